"""What a model's routers and experts do with some text. It has T tokens, without padding."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.isolation import isolated
from moe_train.models.moe.routed_layer import RoutedLayer, numbered_layers, routing_context
from moe_train.models.readout import hidden_states
from moe_train.records import Batch
from moe_train.routing.balance import entropy
from moe_train.routing.context import RoutingContext


class LayerSurvey(NamedTuple):
    """On the CPU. Routes are those of each token's first pass through the layer."""

    indices: Tensor  # [T, K], with E for an empty slot
    weights: Tensor  # [T, K], with 0 there
    entropy: Tensor  # [T] of the router's probabilities, over the most that it could be
    saliency: Tensor  # [E] the sum of the routing weight times the norm of the expert's output

    @property
    def experts(self) -> int:
        return len(self.saliency)

    def by_expert(self, values: Tensor | None = None) -> Tensor:
        """[E] the sum of each one's `values` [T, K], or else its number of tokens."""
        given = None if values is None else values.flatten().double()
        return self.indices.flatten().bincount(given, self.experts + 1)[:-1].double()

    def chosen(self) -> Tensor:
        """[T, E]."""
        none = torch.zeros(len(self.indices), self.experts + 1, dtype=torch.bool)
        return none.scatter_(1, self.indices, True)[:, :-1]

    def heaviest(self) -> Tensor:
        """[T]."""
        return self.indices.gather(1, self.weights.argmax(1, keepdim=True))[:, 0]


class Survey(NamedTuple):
    ids: Tensor  # [T]
    positions: Tensor
    layers: dict[int, LayerSurvey]  # by block


def kept_apart(model: PreTrainedModel, batches: Iterable[Batch]) -> list[Batch]:
    """The same tokens, such that the model lets no document see another."""
    return isolated(model, list(batches), int)


@torch.no_grad()
def survey(model: PreTrainedModel, batches: Iterable[Batch]) -> Survey:
    """Of batches that are `kept_apart`. The saliency is NaN for experts that we do not compute."""
    layers, tokens, routes = numbered_layers(model), [], defaultdict(list)
    meters = {block: _Meter(layer) for block, layer in layers.items()}
    try:
        for block, layer in layers.items():
            layer.stack.exchange = meters[block]
        for batch in batches:
            tokens.append((batch.input_ids[batch.valid], batch.position_ids[batch.valid]))
            moved = batch.to(model.device)
            with routing_context(list(layers.values()), moved) as contexts:
                hidden_states(model, moved)
            for (block, layer), context in zip(layers.items(), contexts, strict=True):
                routes[block].append(_routes(layer, context, moved.valid))
    finally:
        for layer in layers.values():
            layer.stack.exchange = None
    found = {
        block: LayerSurvey._make([*map(torch.cat, zip(*own, strict=True)), meters[block].totals()])
        for block, own in routes.items()
    }
    return Survey._make([*map(torch.cat, zip(*tokens, strict=True)), found])


def _routes(layer: RoutedLayer, context: RoutingContext, valid: Tensor) -> list[Tensor]:
    """Expert groups lie side by side, and their entropies are averaged."""
    none, parts = layer.config.experts, []
    for group, (_, router, first) in enumerate(layer.groups):
        tokens, record, taken = context.decisions[group, 0]
        is_taken, most = taken < router.experts, torch.tensor(max(2, router.experts)).log()
        own = (
            ((first + taken).where(is_taken, none), none),
            (record.weights.float().where(is_taken, 0), 0),
            (entropy(record.probabilities)[:, None] / most, torch.nan),
        )
        grids = [x.new_full((*valid.shape, x.shape[1]), empty) for x, empty in own]
        for grid, (values, _) in zip(grids, own, strict=True):
            grid[tokens.rows, tokens.columns] = values  # with paths, not every token is here
        parts.append([grid[valid].cpu() for grid in grids])
    indices, weights, entropies = (torch.cat(own, 1) for own in zip(*parts, strict=True))
    return [indices, weights, entropies.mean(1)]


class _Meter:
    """Stands where expert parallelism's exchange would, and runs each slot as a token."""

    def __init__(self, layer: RoutedLayer) -> None:
        self._layer = layer
        self._sums: list[Tensor] = []

    def around(
        self,
        run: Callable[..., Tensor],
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        _: object,
    ) -> Tensor:
        experts, slots, tokens = self._layer.config.experts, indices.shape[1], self._layer.tokens
        named = indices.flatten().clamp_max(experts)
        outputs = run(
            hidden.repeat_interleave(slots, 0), named[:, None], weights.reshape(-1, 1), None
        )
        if tokens and not self._layer.path_router:  # transformers' blocks route padding too
            named = named.where(
                tokens.valid.repeat_interleave(len(named) // len(tokens.valid)), experts
            )
        norms = outputs.norm(dim=1).cpu().double()
        self._sums.append(named.cpu().bincount(norms, experts + 1)[:-1])
        return outputs.unflatten(0, indices.shape).sum(1)

    def totals(self) -> Tensor:
        unknown = torch.full((self._layer.config.experts,), torch.nan)
        return torch.stack(self._sums or [unknown]).sum(0).double()
