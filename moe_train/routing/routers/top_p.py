"""A token takes the fewest experts whose probabilities reach p."""

from torch import Tensor
from torch.nn.functional import pad

from moe_train.routing.router import Router


class TopPRouter(Router):
    def choose(self, scores: Tensor) -> Tensor:
        ranked = super().choose(scores)
        before = pad(scores.gather(1, ranked)[:, :-1], (1, 0)).cumsum(1)
        return ranked.where(before < self.config.top_p, self.experts)

    def weigh(self, scores: Tensor) -> Tensor:
        return scores
