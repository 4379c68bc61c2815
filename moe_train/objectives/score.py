"""A forward pass that learns nothing: its loss, and the work that it took."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.moe.routed_layer import moe_layers, routing_context
from moe_train.objectives.objective import Objective, Tallies, mean_loss
from moe_train.records import NOTHING, Batch
from moe_train.routing.context import PATHS


class Score(NamedTuple):
    """Sums over a batch. `experts` and `path_cost` are averaged over layers."""

    loss: Tensor
    terms: Tensor
    tokens: Tensor
    experts: Tensor  # used by the tokens
    path_cost: Tensor
    tallies: Tallies = NOTHING

    @property
    def mean_loss(self) -> float:
        return mean_loss(self.loss, self.terms).item()

    def packed(self) -> Tensor:
        return flattened(self._parts())

    def refilled(self, packed: Tensor) -> "Score":
        loss, terms, tokens, experts, cost, *rest = unflattened(packed, self._parts())
        return Score(loss, terms, tokens, experts, cost, dict(zip(self.tallies, rest, strict=True)))

    def _parts(self) -> list[Tensor]:
        return [*self[:5], *self.tallies.values()]


def total_of(scores: Iterable[Score]) -> Score:
    """Of one or more."""
    rest = iter(scores)
    first = next(rest)
    return first.refilled(sum((each.packed() for each in rest), first.packed()))


def score(objective: Objective, model: PreTrainedModel, batch: Batch) -> Score:
    """Of a prepared batch."""
    layers = moe_layers(model)
    with routing_context(layers, batch) as contexts:
        loss, tallies, _ = objective.run(model, batch)
    experts, cost = loss.new_zeros(2, dtype=torch.float64)
    for layer, context in zip(layers, contexts, strict=True):
        for (group, _), (_, record, taken) in context.decisions.items():
            if group == PATHS and isinstance(layer, PathLayer):
                cost = cost + cost.new_tensor([*layer.path_router.costs, 0])[taken].sum()
            else:
                experts = experts + (taken < record.logits.shape[1]).sum()
    count = max(1, len(layers))
    return Score(
        loss, objective.count(batch), batch.valid.sum(), experts / count, cost / count, tallies
    )


def assessed(objective: Objective, model: PreTrainedModel, packed: Batch) -> Score:
    """With all that a validation reports."""
    own, more = score(objective, model, objective.prepare(packed)), objective.assess(model, packed)
    added = {key: value + own.tallies.get(key, 0) for key, value in more.items()}
    return own._replace(tallies={**own.tallies, **added})
