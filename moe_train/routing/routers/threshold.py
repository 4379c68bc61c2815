"""The choice of routers that take every expert over a line."""

from torch import Tensor


def positive_experts(margins: Tensor, most: int | None) -> Tensor:
    """[T, E] -> [T, K]. Of more than `most`, those with the widest margins."""
    experts = margins.shape[1]
    widest, indices = margins.topk(min(most or experts, experts))
    return indices.where(widest > 0, experts)
