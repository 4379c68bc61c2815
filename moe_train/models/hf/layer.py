"""Reads the routing of transformers' own MoE layers, and supplies their experts' computation."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import grouped_mm_experts_forward

from moe_train.config.routing import MoEConfig
from moe_train.errors import UserError
from moe_train.models.hf.parts import (
    find_bias,
    find_gate,
    find_top_k,
    has_interface,
    logits_in,
    shape_of,
    weighs_by_sigmoid,
)
from moe_train.models.moe.routed_layer import RoutedLayer, held_and_trained
from moe_train.patching import replaced
from moe_train.records import RoutingRecord
from moe_train.routing.context import Decision
from moe_train.routing.router import Router
from moe_train.routing.routers import ROUTERS
from moe_train_kernels.integration import fused_forward, misfit


class StockRouter(Router):
    """The controller state of a router that stays the model's own. None of it is exported."""

    def __init__(self, config: MoEConfig, bias: tuple[nn.Module, str] | None) -> None:
        super().__init__(0, config)
        del self.weight
        self.own_bias = bias  # the module that has the model's selection bias, and its name there
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer, persistent=False)

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return ROUTERS[self.config.router].score(self, logits)

    def _bias(self) -> Tensor:
        return (
            self.own_bias[0].get_buffer(self.own_bias[1]).view(-1)
            if self.own_bias
            else super()._bias()
        )


class StockLayer(RoutedLayer):
    """A child of the model's MoE block. It has no parameters, and is never called."""

    def __init__(self, block: int, parent: nn.Module, experts: Any, config: Any) -> None:
        count, *sides = shape_of(experts.down_proj)
        size, hidden_size = sides if experts.is_transposed else reversed(sides)
        gate = find_gate(parent, experts, count)
        bias = find_bias(parent, gate, count)
        sigmoid = weighs_by_sigmoid(gate, config, hidden_size)
        moe = MoEConfig(
            experts=count,
            top_k=find_top_k(parent, gate, config),
            expert_size=size,
            router="sigmoid" if sigmoid or (sigmoid is None and bias) else "softmax",
        )
        super().__init__(block, hidden_size, moe)
        self.state = StockRouter(moe, bias).to(_device(experts.down_proj))
        self.misfit = misfit(experts)
        self._parts = gate, experts  # in a tuple, or they would become children of this module
        self._logits: Tensor | None = None
        vars(experts).update(forward=self._compute, backend="auto", held=slice(None), trained=None)
        gate.register_forward_hook(self._note_logits)
        experts.register_forward_pre_hook(self._note_choices, with_kwargs=True)

    @property
    def routers(self) -> list[Router]:
        return [self.state]

    @property
    def router_modules(self) -> list[nn.Module]:
        return [self._parts[0]]

    @property
    def stack(self) -> Any:
        return self._parts[1]

    def _note_logits(self, gate: nn.Module, _: object, output: Any) -> None:
        if self.context is not None:
            self._logits = logits_in(output, self.config.experts)

    def _note_choices(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.context is None:
            return
        if self._logits is None:
            raise UserError(f"{type(self._parts[0]).__name__} does not return its router logits")
        _, indices, weights = *args, *kwargs.values()
        tokens, experts = self.context.tokens, self.config.experts
        logits, self._logits = self._logits.float().reshape(-1, experts), None
        taken = indices.where(tokens.valid[:, None], experts)
        record = RoutingRecord(taken, weights, logits, self.state.score(logits)[1])
        self.context.decisions[0, 0] = Decision(tokens, record, taken)

    def _compute(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (hidden, indices, weights), experts = (*args, *kwargs.values()), self.stack
        trained = held_and_trained(experts, hidden.device)
        if not self.misfit:
            options = {"backend": experts.backend, "trained": trained}
            return fused_forward(experts, hidden, indices, weights, **options)
        partly_frozen = () if trained is None else experts.named_parameters(recurse=False)
        with ExitStack() as stack:
            for name, weight in partly_frozen:
                learning = weight.movedim(0, -1).where(trained, weight.detach().movedim(0, -1))
                stack.enter_context(replaced(experts, name, learning.movedim(-1, 0).contiguous()))
            # Unlike the eager loop, it gives an idle expert a gradient, as sharded engines need.
            output: Tensor = grouped_mm_experts_forward(experts, hidden, indices, weights)
        return output


def attach_layers(model: PreTrainedModel) -> None:
    """Give each of the model's MoE blocks a `StockLayer`, unless it has one."""
    for name, parent in list(model.named_modules()):
        experts = next((m for m in parent.children() if has_interface(m)), None)
        if experts is not None and not hasattr(experts, "held"):
            number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
            parent.routing = StockLayer(
                int(number[1]) if number else 0, parent, experts, model.config
            )


def check_bias_rate(layers: list[RoutedLayer], bias_rate: float) -> None:
    if bias_rate and any(isinstance(x, StockLayer) and not x.state.own_bias for x in layers):
        raise UserError(
            "balance.bias_rate needs routers with a selection bias, and this model's have none; "
            "set it to 0, and use balance.load"
        )


def _device(parameter: Tensor) -> torch.device:
    return torch.device("cpu") if parameter.is_meta else parameter.device
