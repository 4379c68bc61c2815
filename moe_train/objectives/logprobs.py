"""Any loss on the log-probabilities of a batch's targets, for logits that never exist whole.

A loss such as DPO's needs all of a sequence's log-probabilities before it has a gradient for any.
So the logits are computed twice, a chunk at a time: for the values, and then for the gradient.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from moe_train.models.readout import Logits
from moe_train.records import IGNORE


class Logprobs:
    """Compute a loss from `values`, and pass it through `attach`."""

    def __init__(self, logits: Logits, targets: Tensor, temperature: float = 1.0) -> None:
        self._logits = logits
        self._targets = targets
        self._temperature = temperature
        with torch.no_grad():
            _, values = logits.loss(self._of_chunk)
        self.values = values.requires_grad_(torch.is_grad_enabled())  # [T], 0 without a target

    def attach(self, loss: Tensor) -> Tensor:
        """Return the same loss, with a gradient that reaches the model."""
        if not torch.is_grad_enabled():
            return loss
        (slopes,) = torch.autograd.grad(loss, self.values)

        def weighted(logits: Tensor, chunk: slice) -> Tensor:
            return slopes[chunk] * self._of_chunk(logits, chunk)

        linear, _ = self._logits.loss(weighted)
        return loss.detach() + (linear - linear.detach())

    def _of_chunk(self, logits: Tensor, chunk: slice) -> Tensor:
        scaled = logits if self._temperature == 1 else logits / self._temperature
        return -cross_entropy(scaled, self._targets[chunk], ignore_index=IGNORE, reduction="none")
