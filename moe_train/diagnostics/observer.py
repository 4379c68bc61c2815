"""Sums what a model's routers do in a loop that is not ours, through hooks on its forward."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from moe_train.config.routing import BalanceConfig
from moe_train.diagnostics.inspection import Inspection, inspecting, spread_of
from moe_train.diagnostics.totals import Sums, measure
from moe_train.engines.engine import Engine
from moe_train.models.moe.auxiliary import Balancer, RoutingSums, in_batch
from moe_train.models.moe.routed_layer import recording
from moe_train.records import Batch, StepResult
from moe_train.routing.context import RoutingContext

_TOKENS_AT_ONCE = 256


class Observer:
    """It sees the forward passes in training mode and with gradients, and changes none of them."""

    def __init__(self, engine: Engine, balance: BalanceConfig) -> None:
        self.engine, self._layers = engine, engine.anatomy.layers
        if not self._layers:
            raise ValueError(
                f"{type(engine.model).__name__} has no MoE layer that moe-train can read: neither "
                "a moe_train.MoE, nor experts behind transformers' experts interface"
            )
        self.balancer = Balancer(self._layers, balance)
        self.inspection: Inspection | None = None  # set an empty one to have it filled
        self.batch: Batch | None = None  # the last that `train_step` gave the model
        self.last: tuple[list[RoutingContext], Sums] | None = None
        self.has_aux_loss = False  # in the loss that the last pass returned
        self._dtype, self._parts = engine.dtype, list[Sums]()
        self._open: list[tuple[ExitStack, list[RoutingContext], Inspection | None]] = []
        self._hooks = [
            engine.model.register_forward_pre_hook(self._begin),
            engine.model.register_forward_hook(self._end, with_kwargs=True, always_call=True),
        ]

    def __deepcopy__(self, memo: object) -> "Observer":
        """A copy of the model has the hooks too, and they pass it over."""
        return self

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def take(self, loss: float, with_gradients: bool) -> tuple[StepResult, RoutingSums]:
        """The totals since the last call, over all ranks. `loss` is this rank's mean."""
        engine, parts, self._parts, self.last = self.engine, self._parts, [], None
        if not parts:
            raise RuntimeError(
                "no forward pass in training mode has been seen since the last step; call the "
                "module itself, and not its forward or its parts"
            )
        one = torch.ones_like(parts[0].loss)
        parts[0] = parts[0]._replace(loss=loss * one, terms=one)
        gradients = engine.gradients() if with_gradients else []
        result, totals, _ = measure(engine, parts, gradients, engine.gradient_scale)
        if not with_gradients:
            result = result._replace(grad_norms={}, block_norms={})
        elif not (gradients or result.grad_norms["total"]):
            raise RuntimeError("the model has no gradients; call it between backward and the step")
        return result._replace(dtype=self._dtype), totals.routing

    def _begin(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        stack, learning = (
            ExitStack(),
            model is self.engine.model and model.training and torch.is_grad_enabled(),
        )
        if args and isinstance(args[0], Batch):
            self.batch = args[0]
        summing = learning and self._layers[0].tokens is None  # `train_step` has its own sums
        contexts = stack.enter_context(recording(self._layers)) if summing else []
        found = stack.enter_context(inspecting(model)) if learning and self.inspection else None
        self._open.append((stack, contexts, found))

    def _end(
        self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        stack, contexts, found = self._open.pop()
        stack.close()
        if output is None:  # the forward pass has raised an error
            return
        if found and self.inspection:
            if (logits := _logits_in(output)) is not None:
                self.inspection.logits["output"] = spread_of(logits.split(_TOKENS_AT_ONCE))
            self.inspection.logits.update(found.logits)
            self.inspection.router_norms.update(found.router_norms)
        if contexts:
            valid = _valid_tokens([*args, kwargs], contexts[0])
            placed = [in_batch(*pair, valid) for pair in zip(self._layers, contexts, strict=True)]
            zero = torch.zeros((), device=valid.device)
            sums = Sums(zero, zero, valid.sum(), self.balancer.sums(placed, valid.sum(1)), {})
            self.last, device = (contexts, sums), valid.device.type
            self.has_aux_loss = isinstance(output, Mapping) and {"loss", "aux_loss"} <= set(output)
            cast = torch.is_autocast_enabled(device)
            self._dtype = torch.get_autocast_dtype(device) if cast else self.engine.dtype
            self._parts.append(tree_map(Tensor.detach, sums))


def _valid_tokens(arguments: list[Any], first: RoutingContext) -> Tensor:
    """[R, L] of the tokens that the first MoE layer saw."""
    if not first.decisions:
        raise ValueError("every MoE layer must run in every forward pass, but one did not")
    seen = next(iter(first.decisions.values())).tokens.valid
    named = (own.get("attention_mask") for own in arguments if isinstance(own, Mapping))
    for mask in named:
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == len(seen):
            return mask.to(seen)
    inputs = (x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim > 1)
    return seen.view(next((len(x) for x in inputs if len(seen) % len(x) == 0), 1), -1)


def _logits_in(output: Any) -> Tensor | None:
    first = output[0] if isinstance(output, tuple | list) and output else output
    logits = getattr(output, "logits", first)
    return logits.flatten(0, -2) if isinstance(logits, Tensor) and logits.ndim > 1 else None
