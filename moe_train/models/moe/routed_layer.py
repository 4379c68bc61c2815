"""What a step needs of a routed layer, be it ours or one of transformers' own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_train.config.routing import MoEConfig
from moe_train.records import Batch
from moe_train.routing.context import RoutingContext, Tokens
from moe_train.routing.router import Router


class RoutedLayer(nn.Module):
    def __init__(self, block: int, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.block, self.hidden_size, self.config = block, hidden_size, config
        self.context: RoutingContext | None = None

    @property
    def routers(self) -> list[Router]:
        """Of the experts: one for each group."""
        raise NotImplementedError

    @property
    def router_modules(self) -> Sequence[nn.Module]:
        """Those that own the routers' weights."""
        return self.routers

    @property
    def stack(self) -> Any:
        """The module whose own parameters are the experts', stacked along their first dimension.

        Its `backend` names the op's. Its `held` is the run of the experts that this rank has, and
        its `trained`, unless None, marks those of all the experts that learn.
        """
        raise NotImplementedError


def held_and_trained(stack: Any, device: torch.device) -> Tensor | None:
    if stack.trained is None:
        return None
    stack.trained = stack.trained.to(device)
    trained: Tensor = stack.trained[stack.held]
    return trained


def moe_layers(model: nn.Module) -> list[RoutedLayer]:
    return [module for module in model.modules() if isinstance(module, RoutedLayer)]


@contextmanager
def routing_context(
    layers: Sequence[RoutedLayer], batch: Batch, first_row: Tensor | None = None
) -> Iterator[list[RoutingContext]]:
    """Give each layer its context for one micro-batch. Keep them open until backward has run.

    In a training step, `first_row` is the micro-batch's place in the global batch.
    """
    tokens = Tokens.of(batch.input_ids, batch.position_ids, batch.valid, first_row)
    contexts = [RoutingContext(tokens) for _ in layers]
    for layer, context in zip(layers, contexts, strict=True):
        layer.context = context
    try:
        yield contexts
    finally:
        for layer in layers:
            layer.context = None
