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
from moe_train.routing.context import PATHS, Decision, RoutingContext, joined
from moe_train.routing.paths import update_price
from moe_train.routing.quantiles import margin_histogram
from moe_train.routing.router import Router
from moe_train.routing.usage import Usage, usages_of

CUT_OFF = (
    "an MoE layer ran without gradients, so its auxiliary losses teach nothing; with activation "
    "checkpointing, pass use_reentrant=False"
)
_LOGITS_AT_ONCE = 2**24  # beyond that, launches cost nothing and the copies cost memory


class RoutingSums(NamedTuple):
    """What the routers did with a micro-batch. Each tensor adds up over micro-batches and ranks."""

    penalty: Tensor  # the weighted sum of the auxiliary losses
    aux: dict[str, Tensor]  # each one unweighted, averaged over the routers that have it
    experts: list[list[Usage]]  # by layer and group
    paths: list[Usage]  # by layer


class _Call(NamedTuple):
    group: str
    router: Router
    decision: Decision


class Balancer:
    """Applies the config's `balance` section to a model's MoE layers."""

    def __init__(self, layers: Sequence[RoutedLayer], config: BalanceConfig) -> None:
        self._layers = layers
        self._config = config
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
        """Return a micro-batch's auxiliary losses and usage.

        Args:
            lengths: [R] the weight of each sequence.
            others: an objective's further auxiliary losses.
        """
        terms = [(term, 1) for term in others]
        usages: dict[Router, Usage] = {}
        # A sequence's shares are taken router by router: pooled, opposite collapses would cancel.
        for calls in self._bundles(contexts):
            decision, routing = self._join(calls, lengths)
            bundle_usages = usages_of(decision, len(calls), self._margins(calls))
            usages |= zip((call.router for call in calls), bundle_usages, strict=True)
            terms += self._terms(calls, routing, lengths)
        paths = []
        for layer, context in zip(self._layers, contexts, strict=True):
            if layer.path_router:
                routing = Routing(context.pooled(PATHS), lengths, part=layer.part)
                load = layer.path_router.load_loss(routing)
                terms.append((Penalty("paths", load, self._config.paths), 1))
                paths += usages_of(context.pooled(PATHS))

        by_name = defaultdict(list)
        routers: dict[str, int] = defaultdict(int)
        for term, count in terms:
            by_name[term.name].append(term)
            routers[term.name] += count
        penalty = lengths.new_zeros((), dtype=torch.float32)
        aux = {}
        for name, alike in by_name.items():
            aux[name] = torch.stack([term.value for term in alike]).sum() / routers[name]
            if "/" not in name:  # a group's own value is already in the mean over groups
                penalty = penalty + sum(term.weight * term.value for term in alike) / routers[name]
        experts = [[usages[router] for router in layer.routers] for layer in self._layers]
        return RoutingSums(penalty, aux, experts, paths)

    @property
    def has_effect(self) -> bool:
        """Whether tokens change a step by their routes alone, whatever the objective gives them."""
        routers = [router for layer in self._layers for router in layer.routers]
        has_own_loss = any(type(router).penalties is not Router.penalties for router in routers)
        has_paths = any(layer.path_router for layer in self._layers)
        is_balanced = self._is_weighted or self._config.bias_rate > 0
        return bool(routers) and (is_balanced or has_own_loss or has_paths)

    @property
    def _is_weighted(self) -> bool:
        return any(weight for _, weight in self._losses.values())

    def is_cut_off(self, contexts: Iterable[RoutingContext]) -> bool:
        """Return whether the auxiliary losses of a forward pass lack their gradients."""
        return self._is_weighted and not all(context.differentiable for context in contexts)

    @torch.no_grad()
    def update(self, sums: RoutingSums) -> None:
        """Move the state that steers routing without a gradient, once for each applied step.

        `sums` are the whole global batch's, on the device, so every rank makes the same change.
        """
        for layer, usages in zip(self._layers, sums.experts, strict=True):
            for router, usage in zip(layer.routers, usages, strict=True):
                router.update(usage, self._config.bias_rate)
        if routers := [layer.path_router for layer in self._layers if layer.path_router]:
            update_price(routers, sums.paths)

    def _bundles(self, contexts: Sequence[RoutingContext]) -> Iterator[list[_Call]]:
        """Yield routers of one shape, whose sums take as many launches together as one's alone."""
        alike: dict[tuple[object, ...], list[_Call]] = defaultdict(list)
        for layer, context in zip(self._layers, contexts, strict=True):
            if not context.decisions:
                raise ValueError("every MoE layer must run in every forward pass, but one did not")
            for number, (group, router, _) in enumerate(layer.groups):
                decision = context.pooled(number)
                # The tokens that reach a path layer's experts differ from rank to rank.
                apart = len(alike) if layer.path_router else -1
                key = group, apart, *decision.taken.shape, router.experts, router.uses_bias
                alike[key].append(_Call(group, router, decision))
        for calls in alike.values():
            size = max(1, _LOGITS_AT_ONCE // max(1, calls[0].decision.record.logits.numel()))
            yield from (calls[start : start + size] for start in range(0, len(calls), size))

    @torch.no_grad()
    def _margins(self, calls: list[_Call]) -> Tensor | None:
        if self._config.bias_rule != "quantile" or not calls[0].router.uses_bias:
            return None
        with torch.autocast(calls[0].decision.taken.device.type, enabled=False):
            scores = [call.router.biased_scores(call.decision.record.logits) for call in calls]
        valid = torch.stack([call.decision.tokens.valid for call in calls])
        return margin_histogram(torch.stack(scores), calls[0].router.top_k, valid)

    def _join(self, calls: list[_Call], lengths: Tensor) -> tuple[Decision, Routing]:
        decision = joined([call.decision for call in calls])
        rows = len(lengths)
        shares = None
        if self._config.scope == "global":
            shares = torch.stack([call.router.previous_share for call in calls])
            shares = shares[:, None].expand(-1, rows, -1).flatten(0, 1)
        if len(calls) > 1:
            firsts = torch.arange(0, len(calls) * rows, rows, device=lengths.device)
            numbers = decision.tokens.rows.view(len(calls), -1) + firsts[:, None]
            decision = decision._replace(tokens=decision.tokens._replace(rows=numbers.flatten()))
            lengths = lengths.repeat(len(calls))
        return decision, Routing(decision, lengths, shares, self._layers[0].part)

    def _terms(
        self, calls: list[_Call], routing: Routing, lengths: Tensor
    ) -> Iterator[tuple[Penalty, int]]:
        """Yield the auxiliary losses, each with the number of routers that it sums over."""
        terms = [
            (Penalty(name, loss.total(routing), weight), len(calls))
            for name, (loss, weight) in self._losses.items()
        ]
        for call in calls:
            if type(call.router).penalties is not Router.penalties:
                _, alone = self._join([call], lengths)
                terms += [(term, 1) for term in call.router.penalties(alone)]
        for term, count in terms:
            if term.value.ndim:
                raise UserError(f"the loss {term.name} must be one number: a sum over tokens")
            yield term, count
            if group := calls[0].group:
                yield term._replace(name=f"{group}/{term.name}"), count


def in_batch(layer: RoutedLayer, context: RoutingContext, valid: Tensor) -> RoutingContext:
    """Return the decisions of a layer that was not told of its batch, without the padding.

    `valid` is [R, L]. It does not apply to a layer that saw another number of tokens.
    """
    placed = RoutingContext()
    rows, length = valid.shape
    for key, (tokens, record, taken) in context.decisions.items():
        count, experts = record.logits.shape
        places = torch.arange(count, device=taken.device)
        if layer.path_router:  # only some of the tokens reach its experts
            count = valid.numel()
            places = tokens.rows * length + tokens.columns
        kept = valid.flatten()[places] if count == valid.numel() else tokens.valid
        placed.decisions[key] = Decision(
            tokens._replace(valid=kept, rows=places * rows // max(1, count)),
            record._replace(indices=record.indices.where(kept[:, None], experts)),
            taken.where(kept[:, None], experts),
        )
    return placed
