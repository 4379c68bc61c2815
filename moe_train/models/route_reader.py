"""Reads which experts a model's T tokens really took, on its device and without waiting for it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from moe_train.errors import UserError
from moe_train.models.hf.families import facts_of
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.wrappers import causal_lm_of, text_model_of
from moe_train.models.isolation import text_model_in
from moe_train.models.moe.routed_layer import RoutedLayer, numbered_layers, recording
from moe_train.routing.context import PATHS, RoutingContext

Output = TypeVar("Output")

NO_EXPERT = -1


class Choices(NamedTuple):
    """Each token's K slots. A layer's passes, and in each its expert groups, lie side by side."""

    indices: Tensor  # [T, ..., K] in int64, with NO_EXPERT in an empty slot
    weights: Tensor  # [T, ..., K] in fp32, with 0 there

    @property
    def slots(self) -> int:
        return self.indices.shape[-1]

    def widened(self, slots: int) -> "Choices":
        """Return the same choices, followed by empty slots up to this number."""
        if slots == self.slots:
            return self
        added = 0, slots - self.slots
        return Choices(pad(self.indices, added, value=NO_EXPERT), pad(self.weights, added))


class RouteReader:
    """Reads the routes of one model. A transformers model keeps the hooks that this gives it."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = observed_text_layers(model)

    def read(self, forward: Callable[[], Output]) -> tuple[Output, Choices]:
        """Return the result of one forward pass, and its choices [T, MoE layers, K].

        The tokens are in the order of the flattened batch, padding included. K is that of the
        widest layer, and does not depend on the tokens.
        """
        layers = list(self.layers.values())
        with recording(layers, every_call=True) as contexts:
            output = forward()
        by_layer = list(map(choices_in, layers, contexts))
        slots = max(choices.slots for choices in by_layer)
        indices, weights = zip(*(choices.widened(slots) for choices in by_layer), strict=True)
        return output, Choices(torch.stack(indices, 1), torch.stack(weights, 1))


def observed_text_layers(model: nn.Module) -> dict[int, RoutedLayer]:
    """Return the MoE layers that text passes through, by number. Refuse a dense model."""
    text_model = model
    not_for_text: tuple[str, ...] = ()
    if inner := text_model_in(model):
        text_model = text_model_of(causal_lm_of(inner))
        not_for_text = facts_of(inner.config).not_for_text
    observe_layers(text_model)
    layers = numbered_layers(text_model, outside=not_for_text)
    if not layers:
        raise UserError(f"this {type(inner or model).__name__} is a dense model, and has no routes")
    return layers


def choices_in(layer: RoutedLayer, context: RoutingContext) -> Choices:
    """Return a layer's choices [T, K] in the forward pass that the context has collected."""
    groups = layer.groups
    everyone = next(iter(context.decisions.values())).tokens
    calls = []
    for (group, _), (tokens, record, taken) in context.decisions.items():
        if group == PATHS:
            continue
        _, router, first_expert = groups[group]
        is_taken = taken < router.experts
        indices = (first_expert + taken).where(is_taken, NO_EXPERT)
        weights = record.weights.detach().float().where(is_taken, 0)
        if layer.path_router:  # only some of the tokens have come this far
            places = torch.searchsorted(everyone.numbers(), tokens.numbers())
            shape = len(everyone.ids), taken.shape[1]
            indices = indices.new_full(shape, NO_EXPERT).index_copy_(0, places, indices)
            weights = weights.new_zeros(shape).index_copy_(0, places, weights)
        calls.append(Choices(indices, weights))
    choices = Choices(*(torch.cat(field, 1) for field in zip(*calls, strict=True)))
    slots_in_pass = sum(call.slots for call in calls[: len(groups)])
    return choices.widened(max(choices.slots, layer.most_passes * slots_in_pass))
