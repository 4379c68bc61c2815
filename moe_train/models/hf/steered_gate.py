"""Steers a router of transformers from inside its own `forward`, so that its rules still hold."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moe_train.errors import UserError
from moe_train.models.hf import parts
from moe_train.models.hf.families import FIXED_TOP_K
from moe_train.patching import replaced
from moe_train.routing.steering import Adjustment, check_slots
from moe_train.routing.taps import TOP_K_CALLS, CallTap

_MATMULS = linear, torch.mm, torch.matmul, Tensor.matmul


def check_gate(gate: nn.Module, top_k: int, adjustment: Adjustment) -> None:
    """Refuse an adjustment that a router, which now chooses `top_k` experts, cannot follow."""
    name = type(gate).__name__
    if name in FIXED_TOP_K and adjustment.top_k not in (None, top_k):
        raise UserError(f"{name} always chooses {top_k} for a token; leave out --experts-per-token")
    if not parts.expert_tables(gate):
        return
    looks_up = f"{name} looks up {top_k} experts for each token id in a table"
    if adjustment.changes_logits:
        raise UserError(f"{looks_up}, and has no choice to steer; name another layer")
    if adjustment.top_k and adjustment.top_k > top_k:
        raise UserError(f"{looks_up}; --experts-per-token can be {top_k} at most")


@contextmanager
def steered_gate(
    block: nn.Module, gate: nn.Module, experts: int, adjustment: Adjustment
) -> Iterator[None]:
    """Have a block's router follow an adjustment meanwhile."""
    with ExitStack() as stack:
        if adjustment.top_k:
            for owner, name, value in _settings_for(block, gate, adjustment.top_k):
                stack.enter_context(replaced(owner, name, value))
        tap = _SteeringTap(gate, experts, adjustment)
        stack.enter_context(tap.inside())
        # A linear layer inside the router may multiply by a kernel that is no torch call.
        for module in gate.modules():
            if module is not gate and isinstance(parts.unwrapped(module), nn.Linear):
                stack.enter_context(module.register_forward_hook(tap.after_linear))
        yield


def _settings_for(
    block: nn.Module, gate: nn.Module, top_k: int
) -> Iterator[tuple[nn.Module, str, object]]:
    """Yield each attribute that says how many experts a token takes, with its new value."""
    for owner in (block, gate):
        if hasattr(owner, "top_k"):
            yield owner, "top_k", top_k
    if hasattr(gate, "config") and not hasattr(gate, "top_k"):
        config: Any = copy.copy(gate.config)  # which other modules share
        for key in parts.TOP_K_KEYS:
            setattr(config, key, top_k)
        yield gate, "config", config
    for name, table in parts.expert_tables(gate).items():
        yield gate, name, table[:, :top_k]


class _SteeringTap(CallTap):
    """Shifts the logits as they leave their matmul, and bars ablated experts from each `topk`.

    The shift alone would leave an ablated expert a score of 0, which a selection bias may lift.
    """

    def __init__(self, gate: nn.Module, experts: int, adjustment: Adjustment) -> None:
        super().__init__(gate)
        self._experts = experts
        self._logit_count = parts.logit_count(gate)
        self._adjustment = adjustment
        self._has_shifted = False

    def around(self, forward: Callable[[], Any]) -> Any:
        self._has_shifted = False
        output = super().around(forward)
        if self._adjustment.changes_logits and not self._has_shifted:
            raise UserError(
                f"{type(self.module).__name__} gets its logits from no matmul that moe-train can "
                "see, so its experts cannot be ablated or biased"
            )
        for part in output if isinstance(output, tuple) else ():
            if isinstance(part, Tensor) and part.ndim == 2 and not part.is_floating_point():
                check_slots(self.module, part, self._adjustment)
        return output

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in TOP_K_CALLS:
            return function(self._barred(args[0]), *args[1:], **kwargs)
        result = function(*args, **kwargs)
        return self._shift_once(result) if function in _MATMULS else result

    def after_linear(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        return self._shift_once(output)

    def _shift_once(self, product: Tensor) -> Tensor:
        """Shift a pass's first product that is as wide as the logits. An adapter's comes later."""
        if self._has_shifted or product.shape[-1] != self._logit_count:
            return product
        self._has_shifted = True
        return self._adjustment.shifted(product)

    def _barred(self, scores: Tensor) -> Tensor:
        """Bar experts from scores [..., E] or [T, groups, E / groups], but not from groups' own."""
        if scores.shape[-1] >= self._experts:
            return self._adjustment.barred(scores)
        if prod(scores.shape[1:]) == self._experts:
            return self._adjustment.barred(scores.flatten(1)).view_as(scores)
        return scores
