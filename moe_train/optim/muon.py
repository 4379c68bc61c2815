"""Muon, on any layout.

Engines flatten and shard parameters, which suits only an optimizer that works element by element.
So the matrices are stepped here, through the engine's shards, and its own step publishes them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW

from moe_train.engines.engine import Engine
from moe_train.records import Shard

_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2  # of an update. Matching it lets both share one learning rate and weight decay


class Matrices(NamedTuple):
    """Those of one parameter."""

    shape: tuple[int, int]
    weight_decay: float
    lr_scale: float


class _Run(NamedTuple):
    """Part of a parameter, seen as a stack of matrices."""

    matrix: tuple[int, int]
    start: int
    values: Tensor

    @property
    def size(self) -> int:
        return math.prod(self.matrix)

    def whole(self) -> Tensor:
        """A view of the matrices that it holds in full, [N, rows, columns]."""
        rest = self.values[-self.start % self.size :]
        return rest[: len(rest) // self.size * self.size].view(-1, *self.matrix)

    def cut(self) -> set[int]:
        """The matrices, at most two, of which it holds only a part."""
        ends = (self.start, self.start + len(self.values)) if len(self.values) else ()
        return {end // self.size for end in ends if end % self.size}

    def piece(self, number: int) -> tuple[Tensor, slice]:
        """A view of its part of a matrix, and where in the flattened matrix that lies."""
        offset = number * self.size - self.start
        values = self.values[max(0, offset) : offset + self.size]
        return values, slice(max(0, -offset), max(0, -offset) + len(values))


class Muon(AdamW):
    """AdamW, but for the groups marked `orthogonal`, which `step_matrices` steps."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        matrices: dict[str, Matrices],
        momentum: float,
        **adamw: Any,
    ) -> None:
        super().__init__(groups, **adamw)
        self._matrices, self._momentum = matrices, momentum
        self._cut: dict[str, list[int]] | None = None  # matrices that lie across ranks

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    @torch.no_grad()
    def step_matrices(self, engine: Engine, gradients: list[Shard], lr: float) -> None:
        """Call it on every rank, before the engine's step."""
        masters = {m.name: m for m in engine.masters() if m.name in self._matrices}
        weights = {name: master.shard_of(master.holder) for name, master in masters.items()}
        if self._cut is None:
            self._cut = self._find_cut(engine, weights)
        by_name = {shard.name: shard.values for shard in gradients}
        for name, (matrix, decay, scale) in self._matrices.items():
            # A rank that holds none of a parameter still takes part in its exchange.
            start, update = 0, torch.empty(0, device=engine.ranks.device)
            if master := masters.get(name):
                state = self.state[master.holder]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(master.holder)
                start, momentum = master.start, master.shard_of(state["momentum_buffer"]).values
                gradient = by_name[name].to(momentum) / engine.gradient_scale
                momentum.lerp_(gradient, 1 - self._momentum)
                update = gradient.lerp_(momentum, self._momentum).to(engine.ranks.device)
            self._orthogonalize(engine, name, _Run(matrix, start, update))
            if master:
                values, size = weights[name].values, _ADAMW_RMS * math.sqrt(max(matrix))
                values.mul_(1 - lr * scale * decay).sub_(update.to(values), alpha=lr * scale * size)

    def _find_cut(self, engine: Engine, weights: dict[str, Shard]) -> dict[str, list[int]]:
        own = {
            n: _Run(self._matrices[n].shape, w.start, w.values).cut() for n, w in weights.items()
        }
        cut: dict[str, set[int]] = defaultdict(set)
        for theirs in engine.ranks.on_each(lambda: own):
            for name, numbers in theirs.items():
                cut[name] |= numbers
        return {name: sorted(numbers) for name, numbers in cut.items()}

    def _orthogonalize(self, engine: Engine, name: str, run: _Run) -> None:
        """In place. Only a matrix that lies across ranks travels."""
        run.whole().copy_(orthogonalize(run.whole()))
        assert self._cut is not None
        if not (numbers := self._cut.get(name)):
            return
        joined = run.values.new_zeros(len(numbers), run.size)
        pieces = [(joined[numbers.index(number)], *run.piece(number)) for number in run.cut()]
        for matrix, values, place in pieces if engine.owns(name) else ():
            matrix[place] = values
        engine.ranks.sum(joined)
        for matrix, values, place in pieces:
            values.copy_(orthogonalize(matrix.view(1, *run.matrix)).flatten()[place])


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Newton-Schulz. [N, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _QUINTIC
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
