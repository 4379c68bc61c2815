"""A forward pass that learns nothing: its loss, and the work that it took."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.moe.routed_layer import moe_layers, routing_context
from moe_train.objectives.objective import Objective, Tallies, mean_loss, outcome_of
from moe_train.objectives.roles import Assessment
from moe_train.records import NOTHING, Batch
from moe_train.routing.balance import expert_counts
from moe_train.routing.context import PATHS


class Score(NamedTuple):
    """Sums over a batch. `experts` and `path_cost` are averaged over layers."""

    loss: Tensor
    terms: Tensor
    tokens: Tensor
    experts: Tensor  # used by the tokens
    path_cost: Tensor
    counts: Tensor  # [M, E] tokens that each expert took
    tallies: Tallies = NOTHING

    @property
    def mean_loss(self) -> float:
        return mean_loss(self.loss, self.terms).item()


def total_of(scores: Iterable[Score]) -> Score:
    """Add up one or more scores."""
    rest = iter(scores)
    first = next(rest)
    return unflattened(sum(map(flattened, rest), flattened(first)), first)


def score(objective: Objective, model: PreTrainedModel, batch: Batch) -> Score:
    """Score a prepared batch."""
    layers = moe_layers(model)
    with routing_context(layers, batch) as contexts:
        loss, tallies, _ = outcome_of(objective, model, batch)
    cost = loss.new_zeros((), dtype=torch.float64)
    most = max((layer.config.experts for layer in layers), default=0)
    counts = cost.new_zeros(len(layers), most)
    for layer, context, layer_counts in zip(layers, contexts, counts, strict=True):
        for (group, _), (_, record, taken) in context.decisions.items():
            if group == PATHS and layer.path_router:
                cost = cost + cost.new_tensor([*layer.path_router.costs, 0])[taken].sum()
            else:
                first = layer.groups[group].first
                size = record.logits.shape[1]
                layer_counts[first : first + size] += expert_counts(taken.flatten(), size)
    count = max(1, len(layers))
    terms = objective.count(batch)
    tokens = batch.valid.sum()
    return Score(loss, terms, tokens, counts.sum() / count, cost / count, counts, tallies)


def assessed(
    objective: Objective,
    model: PreTrainedModel,
    packed: Batch,
    own_part: Callable[[Batch], Batch] = lambda batch: batch,
) -> Score:
    """Score a packed batch, with all that a validation reports."""
    scored = score(objective, model, batch := own_part(objective.prepare(packed)))
    counts = not batch.part or batch.part.group.rank() == 0  # all parts assess the whole batch
    more = objective.assess(model, packed) if isinstance(objective, Assessment) else {}
    added = {key: counts * value + scored.tallies.get(key, 0) for key, value in more.items()}
    return scored._replace(tallies={**scored.tallies, **added})
