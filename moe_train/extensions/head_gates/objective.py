"""Next-token prediction through gated heads, after the prefix that the gates come from."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.extensions.head_gates.gates import (
    layer_gaps,
    mean_jaccard_distance,
    sparsity_at,
    temperature_at,
)
from moe_train.extensions.head_gates.graph import Gating, HeadGraph
from moe_train.models.readout import target_loss
from moe_train.objectives.objective import Objective, Outcome, Tallies
from moe_train.records import IGNORE, Batch, Penalty

_SHUT = 0.01


class Gated(Objective):
    scores_all_text = False

    def prepare(self, batch: Batch) -> Batch:
        targets = batch.targets.clone()
        targets[:, : self.config.model.connections.prefix - 1] = IGNORE  # the next is after it
        return batch._replace(targets=targets)

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        graph: HeadGraph = model.model.graph
        gates = graph(batch.input_ids, self._gating(graph, batch))
        loss = target_loss(model, batch._replace(features={"gates": gates}))
        gaps = layer_gaps(graph.nodes, graph.heads, gates.device)
        lengths = batch.valid.sum(1)

        def over_tokens(values: Tensor, edges: Tensor) -> Tensor:
            return ((values * edges).sum((1, 2)) * lengths).sum() / edges.sum().clamp_min(1)

        mean = over_tokens(gates, gaps > 0)
        tallies = {
            "tokens": lengths.sum(),
            "mean_gate": mean.detach(),
            "open_adjacent": over_tokens(gates > 0.5, gaps == 1),
            "open_skip": over_tokens(gates > 0.5, gaps > 1),
            "nll_soft": loss.detach(),
        }
        weight = sparsity_at(graph.settings, self.step, self.steps)
        return Outcome(loss, tallies, (Penalty("sparsity", mean, weight),))

    def assess(self, model: PreTrainedModel, batch: Batch) -> Tallies:
        batch = self.prepare(batch)
        graph = model.model.graph
        hard = {"gates": graph(batch.input_ids, Gating("hard"))}
        plain = {"gates": graph(batch.input_ids, Gating("open")), "normed": False}
        return {
            "nll_hard": target_loss(model, batch._replace(features=hard)),
            "nll_baseline": target_loss(model, batch._replace(features=plain)),
        }

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        def means(prefix: str, keys: list[str], count: Tensor) -> dict[str, float]:
            return {f"{prefix}/{key}": (tallies[key] / count.clamp_min(1)).item() for key in keys}

        shares = ["mean_gate", "open_adjacent", "open_skip"]
        if prefix == "val":
            losses = ["nll_soft", "nll_hard", "nll_baseline"]
            return means("val", losses, count) | means("val", shares, tallies["tokens"])
        moment = self.config.model.connections, self.step, self.steps
        return means("topology", shares, tallies["tokens"]) | {
            "topology/temperature": temperature_at(*moment),
            "topology/sparsity_weight": sparsity_at(*moment),
        }

    def study(self, model: PreTrainedModel, sample: Batch) -> dict[str, float]:
        graphs = model.model.graph(sample.input_ids, Gating("hard")).flatten(1) > 0
        return {"topology/jaccard": mean_jaccard_distance(graphs)}

    def symptoms(self, metrics: dict[str, float]) -> dict[str, str]:
        mean, weight = (metrics[f"topology/{key}"] for key in ("mean_gate", "sparsity_weight"))
        if mean < _SHUT or (
            mean > 1 - _SHUT and 0 < weight == self.config.model.connections.sparsity
        ):
            state = "closed" if mean < _SHUT else "open"
            return {"gate_collapse": f"nearly every gate is {state}, with a mean of {mean:.4f}"}
        return {}

    def _gating(self, graph: HeadGraph, batch: Batch) -> Gating:
        if not self.step:
            return Gating()
        temperature = temperature_at(graph.settings, self.step, self.steps)
        graph.temperature.fill_(temperature)
        size = graph.nodes, graph.nodes
        noise = np.stack([row.logistic(size=size) for row in self.generators(batch, "gates")])
        return Gating("soft", temperature, torch.from_numpy(noise).float().to(batch.valid.device))
