"""Observes the routing of transformers' own MoE blocks, through hooks."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_train.config.routing import MoEConfig
from moe_train.config.seams import ROUTERS
from moe_train.errors import UserError
from moe_train.models.hf import parts
from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.moe.experts import shape_of
from moe_train.models.moe.routed_layer import RoutedLayer, moe_layers
from moe_train.records import RoutingRecord
from moe_train.routing.context import Decision, Tokens
from moe_train.routing.router import Router


class StockRouter(Router):
    """The controller state of a router that stays the model's own. None of it is exported."""

    def __init__(self, config: MoEConfig, bias: tuple[nn.Module, str] | None) -> None:
        super().__init__(0, config)
        del self.weight
        self._kind: type[Router] = ROUTERS.load(config.router)
        self.has_bias = bias is not None
        self.own_bias = bias  # the module that has the model's selection bias, and its name there
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer, persistent=False)

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kind.score(self, logits)

    def _bias(self) -> Tensor:
        if self.own_bias is None:
            return super()._bias()
        return self.own_bias[0].get_buffer(self.own_bias[1]).view(-1)


class StockLayer(RoutedLayer):
    """A child of the model's MoE block. It has no parameters, and is never called."""

    def __init__(self, parent: nn.Module, experts: Any, config: Any) -> None:
        count, *sides = shape_of(experts.down_proj)
        size, hidden_size = sides if experts.is_transposed else reversed(sides)
        gate = parts.find_gate(parent, experts, count)
        bias = parts.find_bias(parent, gate, count)
        sigmoid = parts.weighs_by_sigmoid(gate, config, hidden_size)
        moe = MoEConfig(
            experts=count,
            top_k=parts.find_top_k(parent, gate, config),
            expert_size=size,
            router="sigmoid" if sigmoid or (sigmoid is None and bias) else "softmax",
        )
        super().__init__(hidden_size, moe)
        self.state = StockRouter(moe, bias).to(_device(experts.down_proj))
        # In a tuple, or they would become children of this module.
        self._parts = gate, TransformersExperts(experts, count, hidden_size, size)
        self._logits: Tensor | None = None
        gate.register_forward_hook(self._note_logits)
        experts.register_forward_pre_hook(self._note_choices, with_kwargs=True)

    @property
    def routers(self) -> list[Router]:
        return [self.state]

    @property
    def router_modules(self) -> list[nn.Module]:
        return [self._parts[0]]

    @property
    def stack(self) -> TransformersExperts:
        return self._parts[1]

    def _is_needed(self) -> bool:
        """Also with no context: a recomputation must save the tensors that the first pass did."""
        return bool(self.contexts) or torch.is_grad_enabled()

    def _note_logits(self, gate: nn.Module, _: object, output: Any) -> None:
        if self._is_needed():
            self._logits = parts.logits_in(output, self.config.experts)

    def _note_choices(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not self._is_needed():
            return
        if self._logits is None:
            raise UserError(f"{type(self._parts[0]).__name__} does not return its router logits")
        _, indices, weights, *_ = *args, *kwargs.values()
        tokens, experts = self.tokens, self.config.experts
        if tokens is None:
            tokens = Tokens.unknown(1, len(indices), indices.device)
        logits, self._logits = self._logits.float().reshape(-1, experts), None
        taken = indices.where(tokens.valid[:, None], experts)
        record = RoutingRecord(taken, weights, logits, self.state.score(logits)[1])
        self.note(0, Decision(tokens, record, taken))


def observe_layers(model: nn.Module) -> list[StockLayer]:
    """Give each of transformers' MoE blocks a `StockLayer`, unless it has one. Returns them all."""
    watched = [layer.stack.holder for layer in moe_layers(model)]
    for parent in list(model.modules()):
        children = map(parts.unwrapped, parent.children())
        experts: Any = next(filter(parts.has_interface, children), None)
        if experts is not None and experts not in watched:
            watched.append(experts)
            parent.routing = StockLayer(parent, experts, experts.config)
    return [module for module in model.modules() if isinstance(module, StockLayer)]


def adopt_layers(model: nn.Module) -> None:
    """Observe them, and from now on compute their experts."""
    for layer in observe_layers(model):
        layer.stack.take_over()


def _device(parameter: Tensor) -> torch.device:
    return torch.device("cpu") if parameter.is_meta else parameter.device
