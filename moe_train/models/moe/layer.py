"""The routed feed-forward layer. Its tensors have the names and shapes of transformers' own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from moe_train.config.routing import MoEConfig
from moe_train.config.seams import EXPERTS, ROUTERS
from moe_train.errors import UserError
from moe_train.models.held_weights import gathered_shape
from moe_train.models.moe.experts import Experts
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.records import RoutingRecord
from moe_train.routing.capacity import part_within_capacity, within_capacity
from moe_train.routing.context import Decision, Tokens
from moe_train.routing.router import Router
from moe_train.routing.steering import Adjustment, check_router, steered_router
from moe_train_kernels.destinations import Passes


class SwiGLU(nn.Module):
    """A dense MLP. Shared experts are one, side by side."""

    def __init__(self, hidden_size: int, inner_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, inner_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, inner_size, bias=False)
        self.down_proj = nn.Linear(inner_size, hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class Mixture(RoutedLayer):
    """Expert groups each have a router, and share one stack of experts and one call of the op."""

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__(hidden_size, config)
        routers = list(Mixture.new_routers(self).values())
        if config.groups:
            self.gates = nn.ModuleList(routers)
        else:
            self.gate = routers[0]
        self.experts: nn.Module = _new_experts(hidden_size, config)  # LoRA wraps it
        shared_size = config.shared_experts * config.expert_size
        self.shared_experts = SwiGLU(hidden_size, shared_size) if shared_size else None

    def new_routers(self) -> dict[str, Router]:
        """Return routers as their constructors leave them, by their names in this module."""
        names = [f"gates.{number}" for number in range(len(self.config.groups))] or ["gate"]
        return {
            name: ROUTERS.load(pool.router)(self.hidden_size, pool)
            for name, pool in zip(names, self.config.pools(), strict=True)
        }

    @property
    def routers(self) -> list[Router]:
        return cast(list[Router], list(self.gates)) if self.config.groups else [self.gate]

    @property
    def stack(self) -> Experts:
        return next(module for module in self.experts.modules() if isinstance(module, Experts))

    def check_steering(self, adjustment: Adjustment) -> None:
        if adjustment.top_k and len(self.groups) > 1:
            raise UserError(
                "each of its expert groups has a top_k of its own; leave out --experts-per-token"
            )
        for router, part in self._by_router(adjustment):
            check_router(router, part)

    @contextmanager
    def steered(self, adjustment: Adjustment) -> Iterator[None]:
        with ExitStack() as stack:
            for router, part in self._by_router(adjustment):
                stack.enter_context(steered_router(router, part))
            yield

    def _by_router(self, adjustment: Adjustment) -> Iterator[tuple[Router, Adjustment]]:
        """Yield each router that an adjustment changes, with its part of that."""
        for _, router, first in self.groups:
            part = adjustment.among(first, router.experts)
            if not part.is_empty:
                yield router, part

    @contextmanager
    def replaying(self) -> Iterator[None]:
        slots: dict[int, int] = {}  # of each group, once its router has chosen
        with ExitStack() as stack:
            for group, router in enumerate(self.routers):
                if type(router).forward is not Router.forward:
                    raise UserError(
                        f"{type(router).__name__} has a forward of its own, so its choices cannot "
                        "be replayed; set objective.replay=false"
                    )
                stack.enter_context(router.choice_tap.hooked(partial(self._replayed, group, slots)))
            yield

    def _replayed(
        self, group: int, slots: dict[int, int], chosen: Tensor, _: Tensor, tokens: Tokens
    ) -> Tensor:
        """Return a group's given experts. Passes, and in each the groups, lie side by side."""
        if self.given_routes is None:
            return chosen
        slots[group] = chosen.shape[1]
        start = tokens.depth * sum(slots.values()) + sum(slots[other] for other in range(group))
        given = self.given_for(tokens)[:, start : start + slots[group]]
        __, router, first = self.groups[group]
        replayed = (given - first).where(given >= 0, router.experts)
        # A token may now take a path through the experts that it did not take before.
        return replayed.where((given >= 0).any(1, keepdim=True), chosen)

    def mix(self, hidden: Tensor, tokens: Tokens, passes: Passes | None = None) -> Tensor:
        """Route tokens [T, d] through their experts, and return the weighted sums [T, d]."""
        decisions = [self.decide(*pair, hidden, tokens) for pair in enumerate(self.routers)]
        indices = decisions[0].taken
        weights = decisions[0].record.weights
        if len(decisions) > 1:
            numbered = [
                (first + taken).where(taken < router.experts, self.config.experts)
                for (_, router, first), (_, _, taken) in zip(self.groups, decisions, strict=True)
            ]
            indices = torch.cat(numbered, 1)
            weights = torch.cat([decision.record.weights for decision in decisions], 1)
        output: Tensor = self.experts(hidden, indices, weights, passes)
        return output if self.shared_experts is None else output + self.shared_experts(hidden)

    def decide(self, group: int, router: Router, hidden: Tensor, tokens: Tokens) -> Decision:
        record = router(hidden, tokens)
        experts = router.experts
        taken = record.indices.clamp_max(experts).where(tokens.valid[:, None], experts)
        # Not by `_replace`, whose result torch 2.11 cannot compile.
        record = RoutingRecord(taken, record.weights, record.logits, record.probabilities)
        if self.training and (factor := router.config.capacity_factor):
            limited = partial(part_within_capacity, self.part) if self.part else within_capacity
            taken = limited(taken, tokens, experts, factor * router.top_k / experts)
        decision = Decision(tokens, record, taken)
        self.note(group, decision)
        return decision


class MoELayer(Mixture):
    """Fills the feed-forward slot of one of our blocks."""

    def forward(self, stream: Tensor, norm: nn.Module, tokens: Tokens) -> Tensor:
        """Return what to add to the residual stream, [R, L, d]."""
        return self.mix(norm(stream).flatten(0, 1), tokens).view_as(stream)


def _new_experts(hidden_size: int, config: MoEConfig) -> Experts:
    experts: Experts = EXPERTS.load(config.expert)(config.experts, hidden_size, config.expert_size)
    for name, parameter in experts.named_parameters():
        if "." in name or gathered_shape(parameter)[:1] != (config.experts,):
            raise UserError(
                f"{name} in {config.expert} must be a parameter of that module itself, with its "
                f"{config.experts} experts along the first dimension"
            )
    return experts
