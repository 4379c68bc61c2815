"""Observes the routing of transformers' own MoE blocks, through hooks."""

from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn

from moe_train.config.routing import MoEConfig
from moe_train.config.seams import ROUTERS
from moe_train.errors import UserError
from moe_train.models.held_weights import gathered_shape
from moe_train.models.hf import older_blocks, parts
from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.hf.families import OLDER_BLOCKS, OlderBlock
from moe_train.models.hf.replayed_gate import ReplayTap
from moe_train.models.hf.steered_gate import check_gate, steered_gate
from moe_train.models.moe.experts import Experts
from moe_train.models.moe.routed_layer import RoutedLayer, moe_layers
from moe_train.records import RoutingRecord
from moe_train.routing.context import Decision, Tokens
from moe_train.routing.router import Router
from moe_train.routing.steering import Adjustment

Bias = tuple[nn.Module, str] | None  # the module that has the selection bias, and its name there


class TransformersRouter(Router):
    """The controller state of a router that stays the model's own. None of it is exported."""

    def __init__(self, config: MoEConfig, bias: Bias) -> None:
        super().__init__(0, config)
        del self.weight
        self._kind: type[Router] = ROUTERS.load(config.router)
        self.has_bias = bias is not None
        self._bias_place = bias
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer, persistent=False)

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kind.score(self, logits)

    def _bias(self) -> Tensor:
        if self._bias_place is None:
            return super()._bias()
        module, name = self._bias_place
        return module.get_buffer(name).view(-1)


class TransformersLayer(RoutedLayer):
    """A child of the model's MoE block. It has no parameters, and is never called."""

    def __init__(
        self,
        moe: MoEConfig,
        hidden_size: int,
        block: nn.Module,
        gate: nn.Module,
        stack: Experts,
        bias: Bias = None,
    ) -> None:
        super().__init__(hidden_size, moe)
        weight = next(iter(stack.stacks().values()))
        self.state = TransformersRouter(moe, bias).to("cpu" if weight.is_meta else weight.device)
        # In a tuple, or they would become children of this module.
        self._parts = block, gate, stack

    @property
    def block(self) -> nn.Module:
        return self._parts[0]

    @property
    def gate(self) -> nn.Module:
        return self._parts[1]

    @property
    def routers(self) -> list[Router]:
        return [self.state]

    @property
    def router_modules(self) -> list[nn.Module]:
        return [self.gate]

    @property
    def stack(self) -> Experts:
        return self._parts[2]

    def check_steering(self, adjustment: Adjustment) -> None:
        gate = parts.unwrapped(self.gate)
        check_gate(gate, self.config.top_k, adjustment)
        parts.find_selection(gate, self.config).check(adjustment)

    def steered(self, adjustment: Adjustment) -> AbstractContextManager[None]:
        return steered_gate(self.block, parts.unwrapped(self.gate), self.config.experts, adjustment)

    def replaying(self) -> AbstractContextManager[None]:
        gate = parts.unwrapped(self.gate)
        if parts.expert_tables(gate):  # a token's id decides, so every pass chooses alike
            return nullcontext()
        return ReplayTap(self.block, self, parts.find_selection(gate, self.config)).inside()

    def take_over(self) -> None:
        """From now on compute its experts, if we can."""

    def _is_needed(self) -> bool:
        """Return whether to note the routes.

        They are noted even without a context, since a recomputation must save the tensors that
        the first pass did.
        """
        return bool(self.contexts) or torch.is_grad_enabled()

    def _note_routes(self, logits: Tensor, indices: Tensor, weights: Tensor) -> None:
        tokens = self.tokens
        experts = self.config.experts
        if tokens is None:
            tokens = Tokens.unknown(1, len(indices), indices.device)
        taken = indices.where(tokens.valid[:, None], experts)
        if logits.shape[-1] > experts:  # a choice of no expert comes as any, with no weight
            logits = logits[..., :experts]
            taken = taken.where(weights != 0, experts)
        logits = logits.float().reshape(-1, experts)
        record = RoutingRecord(taken, weights, logits, self.state.score(logits)[1])
        self.note(0, Decision(tokens, record, taken))


class _InterfaceLayer(TransformersLayer):
    """The block hands its router's choices to a module with transformers' experts interface."""

    def __init__(self, parent: nn.Module, experts: Any, declared: tuple[type, ...]) -> None:
        count, *sides = gathered_shape(experts.down_proj)
        size, hidden_size = sides if experts.is_transposed else reversed(sides)
        config = experts.config
        gate = parts.find_gate(parent, experts, count, declared)
        bias = parts.find_bias(parent, gate, count)
        trial = parts.GateTrial.of(gate, config, hidden_size)
        moe = MoEConfig(
            experts=count,
            top_k=parts.find_top_k(parent, gate, config),
            expert_size=size,
            router="sigmoid" if (trial.weighs_by_sigmoid if trial else bias) else "softmax",
        )
        stack = TransformersExperts(experts, count, hidden_size, size)
        super().__init__(moe, hidden_size, parent, gate, stack, bias)
        self._logits: Tensor | None = None
        source = parts.projection_of(gate) if trial and not trial.has_logits else gate
        source.register_forward_hook(self._note_logits)
        experts.register_forward_pre_hook(self._note_choices, with_kwargs=True)

    def take_over(self) -> None:
        cast(TransformersExperts, self.stack).take_over()

    def _note_logits(self, gate: nn.Module, _: object, output: Any) -> None:
        if self._is_needed():
            self._logits = parts.logits_in(output, self.config.experts)

    def _note_choices(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not self._is_needed():
            return
        if self._logits is None:
            raise UserError(f"{type(self.gate).__name__} does not return its router logits")
        _, indices, weights, *_ = *args, *kwargs.values()
        self._note_routes(self._logits, indices, weights)
        self._logits = None


class _OlderLayer(TransformersLayer):
    """The block has no such interface. Its choices follow from its router's output."""

    def __init__(self, block: Any, facts: OlderBlock) -> None:
        count, hidden_size = gathered_shape(next(block.router.parameters()))
        stack = older_blocks.experts_of(block, facts, count, hidden_size)
        weights = sum(prod(gathered_shape(x)) for x in stack.stacks().values())
        size = weights // (3 * count * hidden_size)
        top_k = parts.find_top_k(block, block.router, None)
        moe = MoEConfig(experts=count, top_k=top_k, expert_size=size, router=facts.router)
        super().__init__(moe, hidden_size, block, block.router, stack)
        self._facts = facts
        block.router.register_forward_hook(self._note_output)

    def take_over(self) -> None:
        older_blocks.take_over(self.block, self.stack)

    def _note_output(self, gate: nn.Module, _: object, output: Any) -> None:
        if self._is_needed():
            self._note_routes(*self._facts.routes(self.block, output))


def observe_layers(model: nn.Module) -> list[TransformersLayer]:
    """Give each of transformers' MoE blocks a layer that observes it, and return them all."""
    watched = [layer.stack.holder for layer in moe_layers(model)]
    declared = parts.declared_routers(model)
    for parent in list(model.modules()):
        children = map(parts.unwrapped, parent.children())
        experts: Any = next(filter(parts.has_interface, children), None)
        facts = OLDER_BLOCKS.get(type(parent).__name__)
        if facts and not hasattr(parent, "routing"):
            parent.routing = _OlderLayer(parent, facts)
        elif experts not in (None, *watched) and not (facts or hasattr(parent, "is_idle")):
            watched.append(experts)
            parent.routing = _InterfaceLayer(parent, experts, declared)
    return [module for module in model.modules() if isinstance(module, TransformersLayer)]


def adopt_layers(model: nn.Module) -> None:
    """Observe transformers' MoE blocks, and from now on compute their experts."""
    for layer in observe_layers(model):
        layer.take_over()
