"""The routed feed-forward layer. Its tensors have the names and shapes of transformers' own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from moe_train.config.model import MoEConfig
from moe_train.routing.context import RoutingContext
from moe_train.routing.routers import ROUTERS
from moe_train_kernels import swiglu_experts


class Experts(nn.Module):
    """All of a layer's experts, stacked, so that an idle one still takes part in every step."""

    backend = "auto"

    def __init__(self, experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * expert_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden_size, expert_size))

    def forward(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return swiglu_experts(
            hidden, indices, weights, self.gate_up_proj, self.down_proj, backend=self.backend
        )


class SharedExperts(nn.Module):
    """The experts that every token uses, side by side as one MLP."""

    def __init__(self, hidden_size: int, inner_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, inner_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, inner_size, bias=False)
        self.down_proj = nn.Linear(inner_size, hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class MoELayer(nn.Module):
    def __init__(self, block: int, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.block = block
        self.context: RoutingContext | None = None
        self.gate = ROUTERS[config.router](hidden_size, config)
        self.experts = Experts(config.experts, hidden_size, config.expert_size)
        shared_size = config.shared_experts * config.expert_size
        self.shared_experts = SharedExperts(hidden_size, shared_size) if shared_size else None

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)  # [R, L, d] -> [T, d]
        record = self.gate(tokens, self.context)
        if self.context is not None:
            self.context.record = record
        output: Tensor = self.experts(tokens, record.indices, record.weights)
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        return output.view_as(hidden)


def moe_layers(model: nn.Module) -> list[MoELayer]:
    return [module for module in model.modules() if isinstance(module, MoELayer)]


@contextmanager
def routing_context(layers: list[MoELayer], valid: Tensor) -> Iterator[list[RoutingContext]]:
    """Give each layer its context for one micro-batch. Keep them open until backward has run."""
    contexts = [RoutingContext(valid) for _ in layers]
    for layer, context in zip(layers, contexts, strict=True):
        layer.context = context
    try:
        yield contexts
    finally:
        for layer in layers:
            layer.context = None
