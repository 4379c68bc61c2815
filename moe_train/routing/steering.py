"""Changes what a router of E experts chooses, and leaves the choosing and weighing to it."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from moe_train.errors import UserError
from moe_train.patching import replaced
from moe_train.routing.context import Tokens
from moe_train.routing.router import Router

_steered: WeakSet[nn.Module] = WeakSet()


@contextmanager
def claimed(routers: Collection[nn.Module]) -> Iterator[None]:
    """Mark routers as steered meanwhile. Refuse those that are already."""
    if not _steered.isdisjoint(routers):
        raise UserError("this model is being steered already; give all the changes in one call")
    _steered.update(routers)
    try:
        yield
    finally:
        _steered.difference_update(routers)


class Adjustment:
    """What steering changes in one layer, or in one of its routers."""

    def __init__(
        self, top_k: int | None, ablated: Collection[int], biases: Mapping[int, float]
    ) -> None:
        self.top_k = top_k
        self.ablated = frozenset(ablated)
        self.biases = biases
        self._vectors: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    @property
    def changes_logits(self) -> bool:
        return bool(self.ablated or self.biases)

    @property
    def is_empty(self) -> bool:
        return self.top_k is None and not self.changes_logits

    def among(self, first: int, experts: int) -> "Adjustment":
        """Return the part for a router whose experts begin at `first`, in its own numbers."""
        own = range(first, first + experts)
        ablated = [expert - first for expert in self.ablated if expert in own]
        biases = {expert - first: bias for expert, bias in self.biases.items() if expert in own}
        return Adjustment(self.top_k, ablated, biases)

    def shifted(self, logits: Tensor) -> Tensor:
        """Return logits [..., E or more] with the biases added, and the ablated ones at -inf."""
        if self.biases:
            biases, _ = self._vectors_for(logits)
            logits = (logits + biases).to(logits.dtype)
        return self.barred(logits)

    def barred(self, scores: Tensor) -> Tensor:
        """Return scores [..., E or more] in which the ablated experts have -inf."""
        if not self.ablated:
            return scores
        _, is_ablated = self._vectors_for(scores)
        return scores.masked_fill(is_ablated, -math.inf)

    def _vectors_for(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's bias, and whether it is ablated. They go to a device only once."""
        width = scores.shape[-1]
        key = width, scores.device
        if key not in self._vectors:
            with torch.inference_mode(False):  # since a later pass may need gradients
                biases = torch.tensor([self.biases.get(column, 0.0) for column in range(width)])
                is_ablated = torch.tensor([column in self.ablated for column in range(width)])
                self._vectors[key] = (
                    biases.to(scores.device, non_blocking=True),
                    is_ablated.to(scores.device, non_blocking=True),
                )
        return self._vectors[key]


class Selection(NamedTuple):
    """How a router chooses: `top_k` experts, from the `top_groups` best of its equal groups."""

    experts: int
    top_k: int
    groups: int = 1
    top_groups: int = 1
    ranked_by: int = 2  # how many of a group's best experts add up to its score

    def check(self, adjustment: Adjustment) -> None:
        """Refuse an adjustment that may leave a token too few experts to choose from."""
        needed = adjustment.top_k or self.top_k
        within_reach = self._within_reach(adjustment.ablated)
        if within_reach >= needed:
            return
        place = f" in its {self.top_groups} of {self.groups} groups" if self.groups > 1 else ""
        fix = "switch fewer off, or lower" if adjustment.ablated else "lower"
        raise UserError(
            f"a token needs {needed} experts, and may have only {within_reach} to choose "
            f"from{place}; {fix} --experts-per-token"
        )

    def _within_reach(self, ablated: Collection[int]) -> int:
        """Return the fewest experts that a token's groups can have left."""
        size = self.experts // self.groups
        lost = Counter(expert // size for expert in ablated)
        left = [size - lost[group] for group in range(self.groups)]
        # A group with too few experts for a score ranks last.
        worst_first = sorted(left, key=lambda count: (count < min(size, self.ranked_by), count))
        return sum(worst_first[: self.top_groups])


def check_router(router: Router, adjustment: Adjustment) -> None:
    """Refuse an adjustment that one of our routers cannot follow."""
    config = router.config
    if type(router).forward is not Router.forward:
        raise UserError(
            f"{type(router).__name__} has a forward of its own; steering needs a router that "
            "overrides only project, score, choose and weigh"
        )
    if adjustment.top_k and not router.has_top_k:
        raise UserError(
            f"the {config.router} router gives a token every expert over a threshold; leave out "
            "--experts-per-token"
        )
    needed = router.top_k if router.has_top_k else 1
    Selection(router.experts, needed, config.selection_groups, config.top_groups).check(adjustment)


def check_slots(router: nn.Module, indices: Tensor, adjustment: Adjustment) -> None:
    """Refuse the choices [T, K] of a router that has ignored its new number of experts."""
    if adjustment.top_k not in (None, indices.shape[1]):
        raise UserError(
            f"{type(router).__name__} chose {indices.shape[1]} experts for a token when told to "
            f"choose {adjustment.top_k}; leave out --experts-per-token"
        )


@contextmanager
def steered_router(router: Router, adjustment: Adjustment) -> Iterator[None]:
    """Have one of our routers follow an adjustment meanwhile."""

    def shift(logits: Tensor, _: Tokens) -> Tensor:
        return adjustment.shifted(logits)

    def choose(chosen: Tensor, scores: Tensor, _: Tokens) -> Tensor:
        check_slots(router, chosen, adjustment)
        if not adjustment.ablated:
            return chosen
        # A score of 0 would not do, since a selection bias may lift it over the others.
        scores = adjustment.barred(scores)
        chosen = router.choose(scores)
        # A user's rule may not go by the scores.
        is_barred = pad(scores, (0, 1)).gather(1, chosen.clamp_max(router.experts)).isneginf()
        return chosen.masked_fill(is_barred, router.experts)

    with ExitStack() as stack:
        stack.enter_context(replaced(router, "top_k", adjustment.top_k or router.top_k))
        stack.enter_context(router.logits_tap.hooked(shift))
        stack.enter_context(router.choice_tap.hooked(choose))
        yield
