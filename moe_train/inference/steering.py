"""`moe_train.steering`, and the same three arguments of the commands that run a model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from numbers import Integral, Real
from typing import Any

from torch import nn

from moe_train.arguments import type_checked
from moe_train.errors import UserError
from moe_train.loading.source import ModelSource
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.models.route_reader import observed_text_layers
from moe_train.patching import borrowed
from moe_train.routing.steering import Adjustment, claimed

Ablations = Mapping[int, Collection[int]]  # by layer, the experts to switch off
Biases = Mapping[int, Mapping[int, float]]  # by layer and expert, what to add to its logit

_LARGEST_BIAS = 10_000  # with which a logit is still finite in fp16


@type_checked
def steering(
    model: nn.Module,
    *,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
) -> AbstractContextManager[None]:
    """Return a context in which a model routes otherwise. At its end the model is as it was.

    The model's own routers still choose the experts and weigh them. Layers have their blocks'
    numbers, and both layers and experts count from 0.

    Args:
        model: what `load_model` gave, any transformers or peft MoE, or a model with `MoE` layers.
        experts_per_token: how many experts a token takes, in every MoE layer.
        ablate: by layer, the experts to switch off, as if they had been pruned.
        steer: by layer and expert, a bias to add to the router's logit.
    """
    return Steering(experts_per_token, ablate, steer).applied(model)


class Steering:
    """The changes that a user asks for. Without any, it leaves every model alone."""

    def __init__(
        self,
        experts_per_token: int | None = None,
        ablate: Ablations | None = None,
        steer: Biases | None = None,
    ) -> None:
        if experts_per_token is not None and experts_per_token < 1:
            raise UserError(f"--experts-per-token must be at least 1, not {experts_per_token}")
        self._top_k = None if experts_per_token is None else int(experts_per_token)
        self._ablated = _checked_ablations(ablate or {})
        self._biases = _checked_biases(steer or {})

    @property
    def is_empty(self) -> bool:
        return not (self._top_k or self._ablated or self._biases)

    def settings(self) -> dict[str, Any]:
        """Return the changes in a form that JSON gives back unchanged."""
        return {
            "experts_per_token": self._top_k,
            "ablate": [[layer, experts] for layer, experts in sorted(self._ablated.items())],
            "steer": [
                [layer, expert, bias]
                for layer, biases in sorted(self._biases.items())
                for expert, bias in sorted(biases.items())
            ],
        }

    def check(self, source: ModelSource) -> None:
        """Refuse what a source's model cannot follow, without reading its weights."""
        if not self.is_empty:
            self._adjustments(source.outline)

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Steer a model meanwhile."""
        with ExitStack() as stack:
            if not self.is_empty:
                adjustments = self._adjustments(model)
                routers = [router for layer in adjustments for router in layer.router_modules]
                stack.enter_context(claimed(routers))
                for layer, adjustment in adjustments.items():
                    if not adjustment.is_empty:
                        stack.enter_context(layer.steered(adjustment))
            yield

    def _adjustments(self, model: nn.Module) -> dict[RoutedLayer, Adjustment]:
        """Return the adjustment of each MoE layer, once it is known that all can follow theirs."""
        with borrowed(model):  # steering needs none of the hooks by which layers are observed
            layers = observed_text_layers(model)
        for number in (*self._ablated, *self._biases):
            if number not in layers:
                known = ", ".join(map(str, layers))
                raise UserError(f"layer {number} is no MoE layer; this model's are {known}")
        adjustments = {}
        for number, layer in layers.items():
            ablated = self._ablated.get(number, [])
            adjustment = Adjustment(self._top_k, ablated, self._biases.get(number, {}))
            try:
                _check_layer(layer, adjustment)
            except UserError as error:
                raise UserError(f"layer {number} cannot be steered: {error}") from None
            adjustments[layer] = adjustment
        return adjustments


def _check_layer(layer: RoutedLayer, adjustment: Adjustment) -> None:
    experts = layer.config.experts
    for expert in (*adjustment.ablated, *adjustment.biases):
        if not 0 <= expert < experts:
            raise UserError(f"it has no expert {expert}; choose from 0 to {experts - 1}")
    if both := adjustment.ablated & adjustment.biases.keys():
        raise UserError(f"expert {min(both)} is both ablated and biased; choose one")
    if not adjustment.is_empty:
        layer.check_steering(adjustment)


def _checked_ablations(ablate: Ablations) -> dict[int, list[int]]:
    checked = {}
    for layer, given in ablate.items():
        experts = given.tolist() if hasattr(given, "tolist") else given  # a tensor or an array
        is_list = isinstance(experts, Collection) and not isinstance(experts, Mapping)
        if not (is_list and all(map(_is_whole, [layer, *experts]))):
            raise UserError(
                "ablate must give layers their lists of experts, as {3: [7]} does; it has "
                f"{layer!r}: {given!r}"
            )
        checked[int(layer)] = sorted(set(map(int, experts)))
    return checked


def _checked_biases(steer: Biases) -> dict[int, dict[int, float]]:
    checked = {}
    for layer, biases in steer.items():
        if not (isinstance(biases, Mapping) and all(map(_is_whole, [layer, *biases]))):
            raise UserError(
                "steer must give layers their experts' biases, as {3: {9: 2.0}} does; it has "
                f"{layer!r}: {biases!r}"
            )
        for bias in biases.values():
            if not (isinstance(bias, Real) and abs(bias) <= _LARGEST_BIAS):
                raise UserError(
                    f"a bias must be a number from -{_LARGEST_BIAS} to {_LARGEST_BIAS}, not "
                    f"{bias!r}; to switch an expert off, ablate it"
                )
        checked[int(layer)] = {int(expert): float(bias) for expert, bias in biases.items()}
    return checked


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)
