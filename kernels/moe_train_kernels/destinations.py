"""Where a back end puts the gradients of the experts' weights."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

SKIP, WRITE, ADD = range(3)


class Destination(NamedTuple):
    gate_up: Tensor
    down: Tensor
    modes: Tensor  # [E]: leave the expert's part alone, overwrite it, or add to it

    @classmethod
    def like(cls, gate_up: Tensor, down: Tensor, trained: Tensor | None = None) -> "Destination":
        """New tensors. The experts that `trained` [E] leaves out get zeros, and cost no work."""
        if trained is not None:
            return cls(
                gate_up.new_zeros(gate_up.shape), down.new_zeros(down.shape), trained.long() * WRITE
            )
        modes = torch.full((len(down),), WRITE, device=down.device)
        return cls(gate_up.new_empty(gate_up.shape), down.new_empty(down.shape), modes)

    def deliver(self, gradient: Tensor, total: Tensor) -> None:
        """Write or add a whole stack's gradient to `total`, which is `gate_up` or `down`."""
        modes = self.modes[:, None, None]
        torch.where(modes == SKIP, total, gradient + total.where(modes == ADD, 0), out=total)


class Passes:
    """Lets calls of the op on one set of weights build one gradient for them, in place.

    Left to autograd, each call would write a whole gradient, and have it added to the others',
    however few tokens it had. Every later call's input must depend on the first one's output.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._total: Destination | None = None

    def destination(
        self, gate_up: Tensor, down: Tensor, trained: Tensor | None, busy: Tensor, last: bool
    ) -> Destination:
        """For the next backward call, in which the experts marked `busy` have tokens."""
        total = self._total or Destination.like(gate_up, down, trained)
        # The total's own modes say what is due next: WRITE until an expert has been written.
        acting = busy | (total.modes == WRITE) if last else busy
        self._total = total._replace(modes=total.modes.where(~busy | (total.modes == SKIP), ADD))
        if last:
            self._total = None
        return total._replace(modes=total.modes.where(acting, SKIP))


def in_fixed_order(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return views of an op's parameters, through which gradients arrive from last to first.

    Autograd delivers three or more gradients from one op in an order that depends on the rest of
    the graph. That may differ between ranks, and ZeRO-2 needs one order on all of them.
    """
    return [x.view_as(x) if x.requires_grad else x for x in parameters]
