"""An all-to-all that runs beside other work, in the forward pass and in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer:
    """Sends a run of each tensor's rows to every rank. Gradients go back the same way.

    Backward mirrors forward, so what runs between `start` and `finish` hides the wait both ways.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        sent: list[int],
        received: list[int],
        note_bytes: Callable[[int], None],
    ) -> None:
        self._group = group
        self._rows = sent, received
        self._note_bytes = note_bytes
        self._in_flight: list[tuple[Any, Tensor]] = []

    def start(self, *tensors: Tensor) -> "Transfer":
        self.learning = [tensor.requires_grad for tensor in tensors]
        self._link = [_Start.apply(self, *tensors)]
        return self

    def finish(self, after: Tensor | None = None) -> tuple[Tensor, ...]:
        """Wait, and return what has arrived. For autograd, it also depends on `after`."""
        arrived: tuple[Tensor, ...] = _Finish.apply(self, self._link.pop(), after)
        return arrived

    def send(self, tensors: Sequence[Tensor], back: bool) -> None:
        sent, received = reversed(self._rows) if back else self._rows
        leaving = sum(sent) - sent[self._group.rank()]
        for tensor in tensors:
            result = tensor.new_empty(sum(received), tensor.shape[1])
            work = dist.all_to_all_single(
                result, tensor.contiguous(), received, sent, self._group, async_op=True
            )
            self._in_flight.append((work, result))
            self._note_bytes(leaving * tensor.shape[1] * tensor.itemsize)

    def receive(self) -> tuple[Tensor, ...]:
        in_flight = self._in_flight
        self._in_flight = []
        for work, _ in in_flight:
            work.wait()
        return tuple(result for _, result in in_flight)


class _Start(torch.autograd.Function):
    """Starts sending. Its result is empty, and only links it to `_Finish`."""

    @staticmethod
    def forward(ctx: Any, transfer: Transfer, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.send(tensors, back=False)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = iter(ctx.transfer.receive())
        return None, *(next(grads) if learns else None for learns in ctx.transfer.learning)


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        return transfer.receive()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        pairs = zip(grads, ctx.transfer.learning, strict=True)
        ctx.transfer.send([grad for grad, learns in pairs if learns], back=True)
        return None, None, None
