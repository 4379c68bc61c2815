"""From the layers' decisions on a micro-batch to its auxiliary losses and the routers' usage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.config.routing import BalanceConfig
from moe_train.config.seams import BALANCE_LOSSES
from moe_train.errors import UserError
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.records import Penalty
from moe_train.routing.balance import Routing
from moe_train.routing.context import PATHS, Decision, RoutingContext
from moe_train.routing.paths import update_price
from moe_train.routing.usage import Usage, usage_of

CUT_OFF = (
    "an MoE layer ran without gradients, so its auxiliary losses teach nothing; with activation "
    "checkpointing, pass use_reentrant=False"
)


class RoutingSums(NamedTuple):
    """Each tensor adds up over micro-batches and ranks."""

    penalty: Tensor  # the weighted sum of the auxiliary losses
    aux: dict[str, Tensor]  # each one unweighted, averaged over the routers that have it
    experts: list[list[Usage]]  # by layer and group
    paths: list[Usage]  # by layer


class Balancer:
    """The `balance` section at work on a model's MoE layers."""

    def __init__(self, layers: Sequence[RoutedLayer], config: BalanceConfig) -> None:
        self._layers, self._config = layers, config
        self._losses = {
            name: (BALANCE_LOSSES.load(name)(), getattr(config, name))
            for name in BALANCE_LOSSES.built_in
        } | {
            name: (BALANCE_LOSSES.build(extra.name, **extra.args), extra.weight)
            for name, extra in config.extra.items()
        }
        if config.bias_rate and not all(r.has_bias for layer in layers for r in layer.routers):
            raise UserError(
                "balance.bias_rate needs routers with a selection bias, and this model's have "
                "none; set it to 0, and use balance.load"
            )

    def sums(
        self, contexts: Sequence[RoutingContext], lengths: Tensor, others: Iterable[Penalty] = ()
    ) -> RoutingSums:
        """`lengths` [R] weighs each sequence. `others` are an objective's own auxiliary losses."""
        terms, experts, paths = list(others), [], []
        # Router by router: pooled first, opposite collapses would cancel.
        for layer, context in zip(self._layers, contexts, strict=True):
            if not context.decisions:
                raise ValueError("every MoE layer must run in every forward pass, but one did not")
            decisions = [context.pooled(group) for group in range(len(layer.routers))]
            terms += self._terms(layer, decisions, lengths)
            experts.append([usage_of(decision) for decision in decisions])
            if layer.path_router:
                load = layer.path_router.load_loss(Routing(context.pooled(PATHS), lengths))
                terms.append(Penalty("paths", load, self._config.paths))
                paths.append(usage_of(context.pooled(PATHS)))

        by_name = defaultdict(list)
        for term in terms:
            by_name[term.name].append(term)
        penalty, aux = lengths.new_zeros((), dtype=torch.float32), {}
        for name, own in by_name.items():
            aux[name] = torch.stack([term.value for term in own]).mean()
            if "/" not in name:  # a group's own value is already in the mean over groups
                penalty = penalty + sum(term.weight * term.value for term in own) / len(own)
        return RoutingSums(penalty, aux, experts, paths)

    def is_cut_off(self, contexts: Iterable[RoutingContext]) -> bool:
        """Whether the auxiliary losses of a forward pass lack their gradients."""
        weighted = any(weight for _, weight in self._losses.values())
        return weighted and not all(context.differentiable for context in contexts)

    @torch.no_grad()
    def update(self, sums: RoutingSums) -> None:
        """Move the state that steers routing without a gradient, once for each applied step.

        `sums` are those of the whole global batch, so every rank makes the same change.
        """

        def moved(usage: Usage) -> Usage:
            device = self._layers[0].routers[0].previous_share.device
            return Usage(*(field.to(device, non_blocking=True) for field in usage))

        for layer, usages in zip(self._layers, sums.experts, strict=True):
            for router, usage in zip(layer.routers, usages, strict=True):
                router.update(moved(usage), self._config.bias_rate)
        if routers := [layer.path_router for layer in self._layers if layer.path_router]:
            update_price(routers, [moved(usage) for usage in sums.paths])

    def _terms(
        self, layer: RoutedLayer, decisions: list[Decision], lengths: Tensor
    ) -> Iterator[Penalty]:
        groups = list(layer.config.groups) or [""]
        for group, router, decision in zip(groups, layer.routers, decisions, strict=True):
            shares = router.previous_share if self._config.scope == "global" else None
            routing = Routing(decision, lengths, shares)
            terms = [
                Penalty(name, loss.total(routing), weight)
                for name, (loss, weight) in self._losses.items()
            ]
            for term in [*terms, *router.penalties(routing)]:
                if term.value.ndim:
                    raise UserError(f"the loss {term.name} must be one number: a sum over tokens")
                yield term
                if group:
                    yield term._replace(name=f"{group}/{term.name}")


def in_batch(layer: RoutedLayer, context: RoutingContext, valid: Tensor) -> RoutingContext:
    """The decisions of a layer that was not told of its batch, without the padding of that.

    `valid` is [R, L]. It does not apply to a layer that saw another number of tokens.
    """
    placed, (rows, length) = RoutingContext(), valid.shape
    for key, (tokens, record, taken) in context.decisions.items():
        count, experts = record.logits.shape
        places = torch.arange(count, device=taken.device)
        if layer.path_router:  # only some of the tokens reach its experts
            count, places = valid.numel(), tokens.rows * length + tokens.columns
        kept = valid.flatten()[places] if count == valid.numel() else tokens.valid
        placed.decisions[key] = Decision(
            tokens._replace(valid=kept, rows=places * rows // max(1, count)),
            record._replace(indices=record.indices.where(kept[:, None], experts)),
            taken.where(kept[:, None], experts),
        )
    return placed
