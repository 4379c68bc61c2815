"""The interface through which a step sees every MoE layer, be it ours or transformers' own."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from torch import Size, Tensor, nn

from moe_train.config.routing import MoEConfig
from moe_train.models.moe.experts import Experts
from moe_train.records import Batch
from moe_train.routing.context import Decision, RoutingContext, Tokens
from moe_train.routing.paths import PathRouter
from moe_train.routing.router import Router
from moe_train.routing.steering import Adjustment
from moe_train.sequence_parts import Part


class Group(NamedTuple):
    name: str  # empty in a layer without groups
    router: Router
    first: int  # of its experts, in the layer's stack


class RoutedLayer(nn.Module):
    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.config = config
        self.path_router: PathRouter | None = None
        self.tokens: Tokens | None = None  # of the micro-batch, where the caller has given them
        self.batch_shape = Size()  # [R, L] of those
        self.part: Part | None = None  # of their sequences, under sequence parallelism
        self.contexts: list[RoutingContext] = []  # that are collecting its decisions
        self.given_routes: Tensor | None = None  # [R, L, K], that it is replaying

    @property
    def routers(self) -> list[Router]:
        """The experts' routers: one for each group."""
        raise NotImplementedError

    @property
    def groups(self) -> list[Group]:
        groups = []
        first = 0
        for name, router in zip(list(self.config.groups) or [""], self.routers, strict=True):
            groups.append(Group(name, router, first))
            first += router.experts
        return groups

    @property
    def router_modules(self) -> Sequence[nn.Module]:
        """The modules that hold the routers' weights."""
        return self.routers

    @property
    def stack(self) -> Experts:
        raise NotImplementedError

    @property
    def most_passes(self) -> int:
        """How often a token may pass through its experts in one call."""
        return 1

    def check_steering(self, adjustment: Adjustment) -> None:
        """Refuse an adjustment that its routers cannot follow."""
        raise NotImplementedError

    def steered(self, adjustment: Adjustment) -> AbstractContextManager[None]:
        """Return a context in which its routers follow an adjustment that has been checked."""
        raise NotImplementedError

    def replaying(self) -> AbstractContextManager[None]:
        """Return a context in which its routers choose `given_routes`, while it has any."""
        raise NotImplementedError

    def given_for(self, tokens: Tokens) -> Tensor:
        """Return the experts [T, K] that those tokens must take, with -1 in an empty slot."""
        assert self.given_routes is not None
        return self.given_routes[tokens.rows, tokens.columns].long()

    def note(self, group: int, decision: Decision) -> None:
        decision = decision.for_all_copies()
        for context in self.contexts:
            context.note(group, decision)


def moe_layers(model: nn.Module) -> list[RoutedLayer]:
    return [module for module in model.modules() if isinstance(module, RoutedLayer)]


def path_routers(model: nn.Module) -> list[PathRouter]:
    return [layer.path_router for layer in moe_layers(model) if layer.path_router]


def block_number(name: str) -> int:
    """Return the first number in a module's or a weight's name, such as 3 for `layers.3.mlp`."""
    found = re.search(r"\.(\d+)\.", f".{name}.")
    return int(found[1]) if found else 0


def block_numbers(model: nn.Module) -> list[int]:
    """Return the number of the block that each of `moe_layers` is in."""
    modules = model.named_modules()
    return [block_number(name) for name, module in modules if isinstance(module, RoutedLayer)]


def numbered_layers(model: nn.Module, outside: Collection[str] = ()) -> dict[int, RoutedLayer]:
    """Return the MoE layers by their blocks' numbers or, if two share a block, in order.

    Those inside a module with one of the names in `outside` are left out.
    """
    by_name = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, RoutedLayer) and set(outside).isdisjoint(name.split("."))
    }
    by_block = {block_number(name): layer for name, layer in by_name.items()}
    return by_block if len(by_block) == len(by_name) else dict(enumerate(by_name.values()))


@contextmanager
def recording(
    layers: Sequence[RoutedLayer], every_call: bool = False
) -> Iterator[list[RoutingContext]]:
    """Collect each layer's decisions, and change nothing that it computes."""
    contexts = [RoutingContext(every_call) for _ in layers]
    for layer, context in zip(layers, contexts, strict=True):
        layer.contexts = [*layer.contexts, context]  # DataParallel's replicas share the old list
    try:
        yield contexts
    finally:
        for layer, context in zip(layers, contexts, strict=True):
            layer.contexts = [other for other in layer.contexts if other is not context]


@contextmanager
def routing_context(
    layers: Sequence[RoutedLayer], batch: Batch, first_row: Tensor | None = None
) -> Iterator[list[RoutingContext]]:
    """Collect the layers' decisions, and tell them of the batch's tokens.

    Keep it open until backward has run. In a training step, `first_row` is the micro-batch's place
    in the global batch.
    """
    tokens = Tokens.of(batch.input_ids, batch.position_ids, batch.valid, first_row)
    if batch.part:
        tokens = tokens._replace(columns=tokens.columns + batch.part.columns.start)
    shape = batch.valid.shape
    if sharing := batch.sharing:
        tokens = tokens.distinct(sharing)
        shape = Size([1, len(sharing.places)])
    for layer in layers:
        layer.tokens = tokens
        layer.batch_shape = shape
        layer.part = batch.part
    try:
        with _replaying(layers, batch.routes), recording(layers) as contexts:
            yield contexts
    finally:
        for layer in layers:
            layer.tokens = layer.part = None


@contextmanager
def _replaying(layers: Sequence[RoutedLayer], routes: Tensor | None) -> Iterator[None]:
    with ExitStack() as stack:
        if routes is not None:
            for layer, own_routes in zip(layers, routes.unbind(2), strict=True):
                stack.enter_context(_given(layer, own_routes))
                stack.enter_context(layer.replaying())
        yield


@contextmanager
def without_replay(model: nn.Module) -> Iterator[None]:
    """Let a model's routers choose for themselves meanwhile, though the batch has routes."""
    with ExitStack() as stack:
        for layer in moe_layers(model):
            stack.enter_context(_given(layer, None))
        yield


@contextmanager
def _given(layer: RoutedLayer, routes: Tensor | None) -> Iterator[None]:
    before = layer.given_routes
    layer.given_routes = routes
    try:
        yield
    finally:
        layer.given_routes = before
