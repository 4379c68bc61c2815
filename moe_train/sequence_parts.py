"""Sequence parallelism: N ranks share R sequences, and each holds L / N of their positions."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)  # no tuple, so that `Batch.map` passes it by
class Part:
    """This rank's run of positions. All ranks of the group call its methods together."""

    group: dist.ProcessGroup
    positions: Tensor  # [R, L] of the whole sequences
    bounds: Tensor  # of their documents

    @property
    def columns(self) -> slice:
        length = self.positions.shape[1] // self.group.size()
        return slice(self.group.rank() * length, (self.group.rank() + 1) * length)

    def total(self, values: Tensor) -> Tensor:
        """Summed over the parts."""
        summed: Tensor = _Total.apply(self.group, values)
        return summed

    def whole(self, values: Tensor) -> Tensor:
        """[R, L / N, ...] -> [R, L, ...], without a gradient."""
        parts = [torch.empty_like(values) for _ in range(self.group.size())]
        dist.all_gather(parts, values.contiguous(), self.group)
        return torch.cat(parts, 1)

    @torch.compiler.disable
    def by_heads(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """[R, L / N, heads, size] -> [R, L, heads / N, size]. Too few key heads are repeated."""
        size = self.group.size()
        if (copies := size // math.gcd(size, keys.shape[2])) > 1:
            keys, values = (x.repeat_interleave(copies, 2) for x in (keys, values))
        by_rank = [x.unflatten(2, (size, -1)).movedim(2, 0) for x in (queries, keys, values)]
        arrived = _AllToAll.apply(self.group, torch.cat(by_rank, 3))
        whole = arrived.transpose(0, 1).flatten(1, 2)
        return list(whole.split([x.shape[3] for x in by_rank], 2))

    @torch.compiler.disable
    def by_positions(self, mixed: Tensor) -> Tensor:
        """The reverse, for one tensor."""
        by_rank = mixed.unflatten(1, (self.group.size(), -1)).transpose(0, 1)
        arrived: Tensor = _AllToAll.apply(self.group, by_rank)
        return arrived.movedim(0, 2).flatten(2, 3)


class _AllToAll(torch.autograd.Function):
    """Over the first dimension. It is its own adjoint, as `_Total` is."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, sent: Tensor) -> Tensor:
        ctx.group, received = group, sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _AllToAll.apply(ctx.group, grad)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, values: Tensor) -> Tensor:
        ctx.group, summed = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed, group=group)
        return summed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _Total.apply(ctx.group, grad)
