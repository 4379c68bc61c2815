"""Each expert is scored on its own."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from moe_train.routing.router import Router


class SigmoidRouter(Router):
    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        # Normalising in log space survives a token whose scores all underflow.
        return logits.sigmoid(), logsigmoid(logits).softmax(1)
