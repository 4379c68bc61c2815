"""A forward pass that learns nothing: its loss, and the work that it took."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.path_layer import PathLayer
from moe_train.models.routed_layer import moe_layers, routing_context
from moe_train.objectives import Objective
from moe_train.records import Batch
from moe_train.routing.context import PATHS


class Score(NamedTuple):
    """Sums over a batch. The last two are averaged over layers."""

    loss: Tensor
    terms: Tensor
    tokens: Tensor
    experts: Tensor  # used by the tokens
    path_cost: Tensor

    def stacked(self) -> Tensor:
        return torch.stack([field.double() for field in self])


def score(objective: Objective, model: PreTrainedModel, batch: Batch) -> Score:
    layers = moe_layers(model)
    with routing_context(layers, batch) as contexts:
        loss = objective.loss_sum(model, batch)
    experts, cost = loss.new_zeros(2, dtype=torch.float64)
    for layer, context in zip(layers, contexts, strict=True):
        for (group, _), (_, record, taken) in context.decisions.items():
            if group == PATHS and isinstance(layer, PathLayer):
                cost = cost + cost.new_tensor([*layer.path_router.costs, 0])[taken].sum()
            else:
                experts = experts + (taken < record.logits.shape[1]).sum()
    count = max(1, len(layers))
    return Score(loss, objective.count(batch), batch.valid.sum(), experts / count, cost / count)
