"""Measures what a 16-bit export loses."""

import math

import torch
from torch import Tensor

from moe_train.checkpoint.reader import Checkpoint
from moe_train.tools.export.logit_check import checkpoint_logits
from moe_train.tools.export.result import Rounding


def rounding_cost(checkpoint: Checkpoint, logits: Tensor, dtype: torch.dtype) -> Rounding:
    """`logits` are the export's."""
    exact = checkpoint_logits(checkpoint)
    error = (logits - exact).square().mean().sqrt()
    return Rounding(float(error), float(exact.std()), *_lora_shares(checkpoint, dtype))


def _lora_shares(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[float | None, float | None]:
    """A change of less than half a unit in a weight's last place rounds away when it is merged."""
    if not checkpoint.config().train.lora.rank:
        return None, None
    read, size, kept, error = checkpoint.reader(), 0.0, 0.0, 0.0
    for name, _ in checkpoint.skeleton().named_parameters():
        merged, base = read(name), checkpoint.unmerged(name)
        if not torch.equal(merged, base):
            change, exported = merged - base, merged.to(dtype) - base
            size += float(change.square().sum())
            kept += float((exported * change).sum())
            error += float((exported - change).square().sum())
    return (kept / size, math.sqrt(error / size)) if size else (None, None)
