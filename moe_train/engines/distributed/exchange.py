"""Expert parallelism's traffic. T tokens have K slots each, and N ranks share out the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_train.engines.distributed.recomputation import once
from moe_train.engines.distributed.transfer import Transfer
from moe_train.routing.balance import expert_counts
from moe_train_kernels.destinations import Passes

# Each chunk reads all the weights, which only pays if the mean expert has this many rows in it.
_ROWS_IN_A_CHUNK = 256


@dataclass
class Traffic:
    """What one rank has exchanged, summed over a step."""

    bytes_sent: int = 0
    busiest: int = 0  # the slots that the busiest rank of its group computed
    mean: float = 0.0  # and the mean rank


class _Chunk(NamedTuple):
    tokens: Tensor  # [S] that travel, by the rank that they go to
    experts: Tensor  # [S, K] by their numbers on that rank. Other ranks' make empty slots
    sent: list[int]  # [N] tokens
    received: list[int]
    slots: int  # that are not empty, among those received


class Exchange(nn.Module):
    """Takes a token once to each rank that holds any of its experts, and brings back their sum.

    Many tokens go in two chunks, so that one travels while the other is computed. None is dropped.
    """

    def __init__(self, experts: int, group: dist.ProcessGroup, replicas: dist.ProcessGroup) -> None:
        """Exchange within `group`, which shares out the experts. `replicas` hold the same ones."""
        nn.Module.__init__(self)
        self.num_experts = experts
        self.group = group
        self.replicas = replicas
        self.ep_size = group.size()
        self.traffic = Traffic()
        self._held = experts // self.ep_size

    @torch.compiler.disable  # the sizes of the exchange change at every step
    def around(
        self,
        local_experts: Callable[..., Tensor],
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        passes: Passes | None,
    ) -> Tensor:
        chunks = once(partial(self._plan, indices))
        passes = passes or (Passes() if len(chunks) > 1 else None)
        going = [
            self._transfer(sent, received).start(
                hidden.index_select(0, tokens), weights.index_select(0, tokens), experts
            )
            for tokens, experts, sent, received, _ in chunks
        ]
        returning = []
        sums = None
        for chunk, transfer in zip(chunks, going, strict=True):
            arrived, scales, experts = transfer.finish(after=sums)  # as `Passes` requires
            # A row for each slot that is not empty, since the op keeps memory for all slots.
            slots = _true_places(experts.flatten() < self._held, chunk.slots)
            rows = slots // experts.shape[1]
            routes = experts.flatten()[slots, None].long(), scales.flatten()[slots, None]
            outputs = local_experts(arrived.index_select(0, rows), *routes, passes)
            sums = _Sum.apply(len(arrived), rows, outputs)
            returning.append(self._transfer(chunk.received, chunk.sent).start(sums))
        returned = [transfer.finish()[0] for transfer in returning]
        tokens = _joined([chunk.tokens for chunk in chunks])
        output: Tensor = _Sum.apply(len(hidden), tokens, _joined(returned))
        return output

    def _plan(self, indices: Tensor) -> list[_Chunk]:
        """Return the chunks to send. This waits for a GPU, and all ranks learn all the sizes."""
        size = self.ep_size
        rank = self.group.rank()
        held = self._held
        slots = expert_counts(indices // held, size)  # [T, N]
        spans = [slice(0, len(slots) // 2), slice(len(slots) // 2, None)]
        both = torch.stack([slots.clamp_max(1), slots], 1)
        local = torch.stack([both[span].sum(0) for span in spans])
        gathered = local.new_empty(size, *local.shape)  # [from, chunk, tokens or slots, to]
        dist.all_gather(list(gathered), local, self.group)
        counts = gathered.cpu()

        loads = counts[:, :, 1].sum((0, 1))
        self.traffic.busiest += int(loads.max())
        self.traffic.mean += int(loads.sum()) / size
        if loads.sum() < len(spans) * _ROWS_IN_A_CHUNK * self.num_experts:
            spans = [slice(0, None)]
            counts = counts.sum(1, keepdim=True)
        chunks = []
        for span, sizes in zip(spans, counts.unbind(1), strict=True):
            sent = sizes[rank, 0].tolist()
            wanted = slots[span] > 0
            places = _true_places(wanted.T.flatten(), sum(sent))
            length = max(1, len(wanted))
            tokens = span.start + places % length
            experts = indices[tokens] - places[:, None] // length * held
            experts = experts.where((experts >= 0) & (experts < held), held)
            experts = experts.to(torch.uint8 if held < 256 else torch.int32)
            received, arriving = sizes[:, :, rank].T.tolist()
            chunks.append(_Chunk(tokens, experts, sent, received, sum(arriving)))
        return chunks

    def _transfer(self, sent: list[int], received: list[int]) -> Transfer:
        def note(count: int) -> None:
            self.traffic.bytes_sent += count

        return Transfer(self.group, sent, received, note)


def _true_places(flags: Tensor, count: int) -> Tensor:
    """Return the places of the true flags, in order. `nonzero` would wait for a GPU."""
    return (~flags).to(torch.uint8).argsort(stable=True)[:count]


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class _Sum(torch.autograd.Function):
    """Does `index_add` onto zeros, but in fp32, and without keeping the terms for backward."""

    @staticmethod
    def forward(ctx: Any, count: int, rows: Tensor, terms: Tensor) -> Tensor:
        ctx.save_for_backward(rows)  # so a recomputation gets here, and leaves nothing in flight
        dtype = torch.promote_types(terms.dtype, torch.float32)
        sums = terms.new_zeros(count, terms.shape[1], dtype=dtype)
        return sums.index_add_(0, rows, terms.to(dtype)).to(terms.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, grad.index_select(0, ctx.saved_tensors[0])
