"""One micro-batch's forward pass: every loss as a sum, and what the routers did."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.config.routing import BalanceConfig
from moe_train.engines.engine import Engine
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.objectives.objective import Objective, Penalty, Tallies
from moe_train.records import Batch
from moe_train.routing.balance import BALANCE_LOSSES, balance_sums, row_means
from moe_train.routing.context import PATHS, Decision, RoutingContext
from moe_train.routing.paths import path_load_sum
from moe_train.routing.router import Router
from moe_train.routing.routers.relu import ReluRouter
from moe_train.routing.usage import Usage, usage_of


class Sums(NamedTuple):
    """Each tensor adds up over micro-batches and ranks."""

    objective: Tensor
    penalty: Tensor  # the weighted sum of the auxiliary losses
    aux: dict[str, Tensor]  # each one unweighted, averaged over the routers that have it
    experts: list[list[Usage]]  # by layer and group
    paths: list[Usage]  # by layer
    tallies: Tallies  # the objective's

    def tensors(self) -> list[Tensor]:
        usages = [*(usage for layer in self.experts for usage in layer), *self.paths]
        return [
            self.objective,
            self.penalty,
            *self.aux.values(),
            *(t for u in usages for t in u),
            *self.tallies.values(),
        ]

    def refilled(self, tensors: Iterator[Tensor]) -> "Sums":
        """With other values, in the order of `tensors()`."""

        def usage() -> Usage:
            return Usage(*(next(tensors) for _ in Usage._fields))

        return Sums(
            next(tensors),
            next(tensors),
            {name: next(tensors) for name in self.aux},
            [[usage() for _ in layer] for layer in self.experts],
            [usage() for _ in self.paths],
            {name: next(tensors) for name in self.tallies},
        )


def loss_sums(
    engine: Engine,
    objective: Objective,
    balance: BalanceConfig,
    contexts: list[RoutingContext],
    batch: Batch,
) -> Sums:
    loss, tallies, penalties = objective.run(engine.model, batch)
    terms, lengths = list(penalties), batch.valid.sum(1)
    # Router by router: pooled first, opposite collapses would cancel.
    experts, paths = [], []
    for layer, context in zip(engine.anatomy.layers, contexts, strict=True):
        decisions = [context.pooled(group) for group in range(len(layer.routers))]
        terms += _expert_terms(layer, decisions, lengths, balance)
        experts.append([usage_of(decision) for decision in decisions])
        if isinstance(layer, PathLayer):
            decision = context.pooled(PATHS)
            load = path_load_sum(layer.path_router, decision, lengths)
            terms.append(Penalty("paths", load, balance.paths))
            paths.append(usage_of(decision))

    by_name = defaultdict(list)
    for term in terms:
        by_name[term.name].append(term)
    penalty, aux = loss.new_zeros(()), {}
    for name, own in by_name.items():
        aux[name] = torch.stack([term.value.detach() for term in own]).mean()
        if "/" not in name:  # a group's own figure is already in the mean over groups
            penalty = penalty + sum(term.weight * term.value for term in own) / len(own)
    return Sums(loss, penalty, aux, experts, paths, tallies)


def _expert_terms(
    layer: RoutedLayer, decisions: list[Decision], lengths: Tensor, balance: BalanceConfig
) -> Iterator[Penalty]:
    groups = list(layer.config.groups) or [""]
    for group, router, decision in zip(groups, layer.routers, decisions, strict=True):
        for term in _router_terms(router, decision, lengths, balance):
            yield term
            if group:
                yield term._replace(name=f"{group}/{term.name}")


def _router_terms(
    router: Router, decision: Decision, lengths: Tensor, balance: BalanceConfig
) -> Iterator[Penalty]:
    share = router.previous_share if balance.scope == "global" else None
    for name, value in zip(BALANCE_LOSSES, balance_sums(decision, lengths, share), strict=True):
        yield Penalty(name, value, getattr(balance, name))
    if isinstance(router, ReluRouter):
        sizes = decision.record.logits.relu().sum(1, keepdim=True)
        by_row = row_means(sizes, decision, len(lengths))[:, 0]
        yield Penalty("l1", (by_row * lengths).sum(), router.l1_weight[0])
