"""Optimizers that need whole matrices, on any engine.

Engines flatten and shard parameters, which suits only an optimizer that works element by element.
So the matrices are stepped here, through the engine's shards, and its own step publishes them.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW

from moe_train.engines.engine import Engine
from moe_train.records import Shard
from moe_train_kernels.machine import multiplies_bf16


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


class MatrixOptimizer(AdamW):
    """Steps the matrices of `optim.matrices` in its own way, and leaves the rest to AdamW."""

    state_keys: tuple[str, ...] = ()  # it keeps one value of each for every weight, from 0
    matrices: dict[str, Matrices] | None = None  # by parameter name
    product_dtype = torch.float32  # for `transform`: the step's, where the device is fast in it
    _cut: dict[str, list[int]] | None = None  # the matrices that lie across ranks

    def direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Element by element, on flat parts of a parameter. It may change both in place."""
        return gradient

    def transform(self, matrices: Tensor) -> Tensor:
        """Whole directions, [N, rows, columns] -> the updates. N may be 0."""
        raise NotImplementedError(f"{type(self).__name__} must define transform")

    def rate_factor(self, rows: int, columns: int) -> float:
        """Multiplies the learning rate of matrices of that shape."""
        return 1.0

    def step(self, closure: Any = None) -> Any:
        if self.matrices is None:
            raise TypeError(f"{type(self).__name__} runs only in moe_train.train, as optim.name")
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("matrices")]
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    @torch.no_grad()
    def step_matrices(
        self, engine: Engine, gradients: list[Shard], lr: float, dtype: torch.dtype
    ) -> None:
        """Call it on every rank, before the engine's step. `dtype` is the forward pass's."""
        is_fast = engine.ranks.device.type == "cuda" or (
            dtype == torch.bfloat16 and multiplies_bf16()
        )
        self.product_dtype = dtype if is_fast else torch.float32
        matrices = self.matrices or {}
        masters = {m.name: m for m in engine.masters() if m.name in matrices}
        weights = {name: master.shard_of(master.holder) for name, master in masters.items()}
        if self._cut is None:
            self._cut = _find_cut(engine, matrices, weights)
        by_name = {shard.name: shard.values for shard in gradients}
        for name, (matrix, decay, scale) in matrices.items():
            # A rank that holds none of a parameter still takes part in its exchange.
            start, update = 0, torch.empty(0, device=engine.ranks.device)
            if master := masters.get(name):
                state = self.state[master.holder]
                if not state:
                    state |= {key: torch.zeros_like(master.holder) for key in self.state_keys}
                own = {key: master.shard_of(state[key]).values for key in self.state_keys}
                gradient = by_name[name].to(weights[name].values) / engine.gradient_scale
                # A copy, since the direction may be the state itself.
                start, update = master.start, gradient.copy_(self.direction(gradient, own))
                update = update.to(engine.ranks.device)
            self._transform(engine, name, _Run(matrix, start, update))
            if master:
                values, size = weights[name].values, self.rate_factor(*matrix)
                values.mul_(1 - lr * scale * decay).sub_(update.to(values), alpha=lr * scale * size)

    def _transform(self, engine: Engine, name: str, run: _Run) -> None:
        """In place. Only a matrix that lies across ranks travels."""
        run.whole().copy_(self.transform(run.whole()))
        assert self._cut is not None
        if not (numbers := self._cut.get(name)):
            return
        joined = run.values.new_zeros(len(numbers), run.size)
        pieces = [(joined[numbers.index(number)], *run.piece(number)) for number in run.cut()]
        for matrix, values, place in pieces if engine.owns(name) else ():
            matrix[place] = values
        engine.ranks.sum(joined)
        for matrix, values, place in pieces:
            values.copy_(self.transform(matrix.view(1, *run.matrix)).flatten()[place])


def _find_cut(
    engine: Engine, matrices: dict[str, Matrices], weights: dict[str, Shard]
) -> dict[str, list[int]]:
    own = {n: _Run(matrices[n].shape, w.start, w.values).cut() for n, w in weights.items()}
    cut: dict[str, set[int]] = defaultdict(set)
    for theirs in engine.ranks.on_each(lambda: own):
        for name, numbers in theirs.items():
            cut[name] |= numbers
    return {name: sorted(numbers) for name, numbers in cut.items()}
