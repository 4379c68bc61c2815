"""Records what a model's routers and E experts do with some text: T tokens, without padding."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.isolation import isolated
from moe_train.models.moe.routed_layer import RoutedLayer, numbered_layers, routing_context
from moe_train.models.readout import hidden_states
from moe_train.models.route_reader import NO_EXPERT, choices_in
from moe_train.progress import tracked
from moe_train.records import Batch
from moe_train.routing.balance import entropy
from moe_train.routing.context import RoutingContext


class LayerSurvey(NamedTuple):
    """The routes of each token's first pass through one layer. The tensors are on the CPU."""

    indices: Tensor  # [T, K], with E for an empty slot
    weights: Tensor  # [T, K], with 0 there
    entropy: Tensor  # [T] of the router's probabilities, over the most that it could be
    saliency: Tensor  # [E] the sum of the routing weight times the norm of the expert's output

    @classmethod
    def joined(cls, layers: Sequence["LayerSurvey"]) -> "LayerSurvey":
        """Return the survey of all their tokens, in order."""
        return cls(
            indices=torch.cat([layer.indices for layer in layers]),
            weights=torch.cat([layer.weights for layer in layers]),
            entropy=torch.cat([layer.entropy for layer in layers]),
            saliency=torch.stack([layer.saliency for layer in layers]).sum(0),
        )

    @property
    def experts(self) -> int:
        return len(self.saliency)

    def by_expert(self, values: Tensor | None = None) -> Tensor:
        """Return [E]: each expert's sum of `values` [T, K], or else its number of tokens."""
        summed = None if values is None else values.flatten().double()
        return self.indices.flatten().bincount(summed, self.experts + 1)[:-1].double()

    def chosen(self) -> Tensor:
        """Return [T, E]: whether each token took each expert."""
        chosen = torch.zeros(len(self.indices), self.experts + 1, dtype=torch.bool)
        return chosen.scatter_(1, self.indices, True)[:, :-1]

    def heaviest(self) -> Tensor:
        """Return [T]: each token's expert of the largest routing weight."""
        return self.indices.gather(1, self.weights.argmax(1, keepdim=True))[:, 0]


class Survey(NamedTuple):
    ids: Tensor  # [T]
    positions: Tensor  # [T] in their documents
    layers: dict[int, LayerSurvey]  # by block

    @classmethod
    def joined(cls, surveys: Sequence["Survey"]) -> "Survey":
        """Return the survey of all their tokens, in order."""
        return cls(
            ids=torch.cat([survey.ids for survey in surveys]),
            positions=torch.cat([survey.positions for survey in surveys]),
            layers={
                block: LayerSurvey.joined([survey.layers[block] for survey in surveys])
                for block in surveys[0].layers
            },
        )


def kept_apart(model: PreTrainedModel, batches: Iterable[Batch]) -> list[Batch]:
    """Return the same tokens, in batches in which the model lets no document see another."""
    return isolated(model, list(batches), int)


@torch.no_grad()
def survey(model: PreTrainedModel, batches: Iterable[Batch]) -> Survey:
    """Run batches that are `kept_apart` through the model, and return what its MoE layers did.

    The saliency is NaN for experts that transformers computes itself.
    """
    surveys = [_survey_batch(model, batch) for batch in tracked("routing the text", batches)]
    return Survey.joined(surveys)


def _survey_batch(model: PreTrainedModel, batch: Batch) -> Survey:
    layers = numbered_layers(model)
    meters = {block: _SaliencyMeter(layer) for block, layer in layers.items()}
    on_device = batch.to(model.device)
    try:
        for block, layer in layers.items():
            layer.stack.exchange = meters[block]
        with routing_context(list(layers.values()), on_device) as contexts:
            hidden_states(model, on_device)
    finally:
        for layer in layers.values():
            layer.stack.exchange = None
    surveys = {
        block: _survey_layer(layer, context, on_device.valid, meters[block].saliency())
        for (block, layer), context in zip(layers.items(), contexts, strict=True)
    }
    return Survey(batch.input_ids[batch.valid], batch.position_ids[batch.valid], surveys)


def _survey_layer(
    layer: RoutedLayer, context: RoutingContext, valid: Tensor, saliency: Tensor
) -> LayerSurvey:
    """Take the choices of the first pass, and average the entropies of the expert groups."""
    choices = choices_in(layer, context)
    first_pass = valid.flatten(), slice(choices.slots // layer.most_passes)
    indices = choices.indices[first_pass].cpu()
    indices = indices.where(indices != NO_EXPERT, layer.config.experts)
    entropies = torch.full((*valid.shape, len(layer.routers)), torch.nan, device=valid.device)
    for group, router in enumerate(layer.routers):
        tokens, record, _ = context.decisions[group, 0]  # with paths, only some of the tokens
        share_of_most = entropy(record.probabilities) / math.log(max(2, router.experts))
        entropies[tokens.rows, tokens.columns, group] = share_of_most
    weights = choices.weights[first_pass].cpu()
    return LayerSurvey(indices, weights, entropies[valid].mean(1).cpu(), saliency)


class _SaliencyMeter:
    """Stands where expert parallelism's exchange would, and runs each slot as a token."""

    def __init__(self, layer: RoutedLayer) -> None:
        self._layer = layer
        self._sums: list[Tensor] = []

    def around(
        self,
        run: Callable[..., Tensor],
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        _: object,
    ) -> Tensor:
        no_expert = self._layer.config.experts
        slot_experts = indices.flatten().clamp_max(no_expert)
        slot_inputs = hidden.repeat_interleave(indices.shape[1], 0)
        outputs = run(slot_inputs, slot_experts[:, None], weights.reshape(-1, 1), None)
        tokens = self._layer.tokens
        if tokens and not self._layer.path_router:  # transformers' blocks route padding too
            is_valid = tokens.valid.repeat_interleave(len(slot_experts) // len(tokens.valid))
            slot_experts = slot_experts.where(is_valid, no_expert)
        norms = outputs.float().norm(dim=1).cpu().double()
        self._sums.append(slot_experts.cpu().bincount(norms, no_expert + 1)[:-1])
        return outputs.unflatten(0, indices.shape).sum(1)

    def saliency(self) -> Tensor:
        unknown = torch.full((self._layer.config.experts,), torch.nan)
        return torch.stack(self._sums or [unknown]).sum(0).double()
