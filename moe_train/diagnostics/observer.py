"""Sums what a model's routers do in a loop that is not ours, through hooks on its forward."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel

from moe_train.config.routing import BalanceConfig
from moe_train.diagnostics.inspection import Inspection, inspecting, spread_of
from moe_train.diagnostics.totals import Sums, measure
from moe_train.engines.engine import Engine
from moe_train.models.moe.auxiliary import Balancer, RoutingSums, in_batch
from moe_train.models.moe.routed_layer import moe_layers, recording
from moe_train.records import Batch, StepResult
from moe_train.routing.context import RoutingContext

_TOKENS_AT_ONCE = 256


class Observer:
    """Sees the forward passes in training mode and with gradients, and changes none of them."""

    def __init__(self, engine: Engine, balance: BalanceConfig) -> None:
        self.engine = engine
        self._layers = engine.anatomy.layers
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
        self._dtype = engine.dtype
        self._parts: list[Sums] = []
        # A trainer may call the backbone itself: several times in one pass, or outside any.
        self._backbone = backbone = _backbone_of(engine.model)
        self._calls: list[tuple[ExitStack, Inspection | None, list[Any]]] = []  # of the model
        self._passes: list[tuple[ExitStack, list[RoutingContext]]] = []  # of the backbone
        self._hooks = [
            engine.model.register_forward_pre_hook(self._begin, with_kwargs=True),
            backbone.register_forward_pre_hook(self._begin_pass),
            backbone.register_forward_hook(self._end_pass, with_kwargs=True, always_call=True),
            engine.model.register_forward_hook(self._end, always_call=True),
        ]

    def __deepcopy__(self, memo: object) -> "Observer":
        """Return this observer: a copy of the model has its hooks too, which pass the copy over."""
        return self

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def take(self, loss: float, with_gradients: bool) -> tuple[StepResult, RoutingSums]:
        """Return the totals since the last call, over all ranks. `loss` is this rank's mean."""
        engine = self.engine
        parts = self._parts
        self._parts = []
        self.last = None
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

    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and isinstance(args[0], Batch):
            self.batch = args[0]
        stack = ExitStack()
        inspects = self.inspection and model is self.engine.model and _is_learning(model)
        found = stack.enter_context(inspecting(model)) if inspects else None
        self._calls.append((stack, found, [*args, kwargs]))

    def _end(self, model: nn.Module, _: object, output: Any) -> None:
        stack, found, _arguments = self._calls.pop()
        stack.close()
        if output is None:  # the forward pass has raised an error
            return
        if found and self.inspection:
            if (logits := _logits_in(output)) is not None:
                self.inspection.logits["output"] = spread_of(logits.split(_TOKENS_AT_ONCE))
            self.inspection.logits.update(found.logits)
            self.inspection.router_norms.update(found.router_norms)
        if model is self.engine.model and _is_learning(model):
            self.has_aux_loss = isinstance(output, Mapping) and {"loss", "aux_loss"} <= set(output)

    def _begin_pass(self, backbone: nn.Module, _: object) -> None:
        stack = ExitStack()
        is_ours = self._layers[0].tokens is not None  # `train_step` has its own sums
        sums = backbone is self._backbone and _is_learning(backbone) and not is_ours
        self._passes.append((stack, stack.enter_context(recording(self._layers)) if sums else []))

    def _end_pass(
        self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        stack, contexts = self._passes.pop()
        stack.close()
        if output is None or not contexts:
            return
        by_name = dict(zip(inspect.signature(backbone.forward).parameters, args, strict=False))
        of_the_model = self._calls[-1][2] if self._calls else []
        valid = _valid_tokens([by_name | kwargs, *args, *of_the_model], contexts[0])
        placed = [in_batch(*pair, valid) for pair in zip(self._layers, contexts, strict=True)]
        zero = torch.zeros((), device=valid.device)
        sums = Sums(zero, zero, valid.sum(), self.balancer.sums(placed, valid.sum(1)), {})
        self.last = contexts, sums
        self.has_aux_loss = False
        device = valid.device.type
        is_cast = torch.is_autocast_enabled(device)
        self._dtype = torch.get_autocast_dtype(device) if is_cast else self.engine.dtype
        self._parts.append(tree_map(Tensor.detach, sums))


def _backbone_of(model: nn.Module) -> nn.Module:
    """Find the innermost transformers model that has all the MoE layers, or else the model."""
    count = len(moe_layers(model))
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [model, *(module for module in inner if len(moe_layers(module)) == count)][-1]


def _is_learning(module: nn.Module) -> bool:
    """Return whether this is a training pass, and not one that backward is recomputing."""
    return module.training and torch.is_grad_enabled() and not ModuleTracker().is_bw


def _valid_tokens(arguments: list[Any], first: RoutingContext) -> Tensor:
    """Return which of the tokens that the first MoE layer saw are not padding, [R, L]."""
    if not first.decisions:
        raise ValueError("every MoE layer must run in every forward pass, but one did not")
    seen = next(iter(first.decisions.values())).tokens.valid
    masks = (given.get("attention_mask") for given in arguments if isinstance(given, Mapping))
    for mask in masks:
        if isinstance(mask, Tensor) and mask.ndim == 4:  # [R, heads, queries, keys]
            allowed = mask > -1e4 if mask.is_floating_point() else mask.bool()
            mask = allowed.flatten(1, 2).any(1)
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == len(seen):
            return mask.to(seen)
    inputs = (x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim > 1)
    return seen.view(next((len(x) for x in inputs if len(seen) % len(x) == 0), 1), -1)


def _logits_in(output: Any) -> Tensor | None:
    first = output[0] if isinstance(output, tuple | list) and output else output
    logits = getattr(output, "logits", first)
    return logits.flatten(0, -2) if isinstance(logits, Tensor) and logits.ndim > 1 else None
