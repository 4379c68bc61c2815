"""State that steers routing without a gradient. It changes once per applied step."""

import torch
from torch import Tensor

from moe_train.routing.routers import Router


@torch.no_grad()
def update_controllers(router: Router, counts: Tensor, bias_rate: float) -> None:
    """`counts` [E] is how many tokens of the whole global batch each expert took."""
    counts = counts.to(router.selection_bias.device)
    total = counts.sum()
    # In integers, so that an expert exactly at the mean is left alone.
    router.selection_bias += bias_rate * (total - len(counts) * counts).sign()
    router.previous_share.copy_((counts / total).where(total > 0, router.previous_share))
