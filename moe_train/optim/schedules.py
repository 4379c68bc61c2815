"""The length of a run, and its learning rate as a plain function of the step."""

import math
from fractions import Fraction
from itertools import pairwise
from typing import Any

from moe_train.config.schema import Config
from moe_train.config.training import OptimConfig


def total_steps(config: Config, corpus_rows: int) -> int:
    """A budget of tokens or epochs is spent at each stage's own rate."""
    train, length = config.train, config.data.seq_len
    if train.steps is not None:
        return train.steps
    # In rows of the length that `corpus_rows` have.
    left: Any = (
        Fraction(train.tokens, length) if train.tokens else (train.epochs or 0) * corpus_rows
    )
    for first, following in pairwise([*config.first_steps, math.inf]):
        stage = config.at(int(first))
        rate = Fraction(stage.train.batch_size * stage.data.seq_len, length)
        if (last := first - 1 + math.ceil(left / rate)) < following:
            break
        left -= rate * (following - first)
    return int(last) * (config.objective.updates if config.objective.samples_batches else 1)


def warmup_steps(optim: OptimConfig, steps: int) -> int:
    if optim.warmup_steps is not None:
        return optim.warmup_steps
    return math.ceil(Fraction(str(optim.warmup_ratio)) * steps)  # as a float, 0.07 * 100 is over 7


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """For the `step`-th update of `steps`, counted from 1.

    It is the curve's value where the step begins, so that the last one is not wasted at 0.
    """
    if optim.follows_deepspeed:
        return _deepspeed_rate(optim, step, optim.total_steps or steps)
    warmup = warmup_steps(optim, steps)
    if step <= warmup:
        return optim.lr * step / warmup
    last_at_peak: float = warmup
    if optim.schedule == "wsd":
        last_at_peak = max(last_at_peak, steps * (1 - optim.decay_fraction))
    if optim.schedule == "constant" or step - 1 <= last_at_peak:
        return optim.lr
    fallen = (step - 1 - last_at_peak) / (steps - last_at_peak)
    if optim.schedule == "cosine":
        fallen = (1 - math.cos(math.pi * fallen)) / 2
    return optim.lr * (1 - fallen * (1 - optim.min_lr_ratio))


def _deepspeed_rate(optim: OptimConfig, step: int, total: int) -> float:
    # Its engine advances a scheduler after each update, and the scheduler counts from -1.
    index, warmup = step - 2, max(2, warmup_steps(optim, total))
    cosine, decay = optim.schedule == "WarmupCosineLR", max(1, total - warmup)
    low = optim.lr * optim.warmup_min_ratio if cosine else optim.warmup_min_lr
    if index < 0:
        return optim.warmup_min_lr  # even a cosine with a minimum ratio starts at 0
    if index < warmup and optim.warmup_type == "linear":
        height = index / warmup
    elif index < warmup:
        height = math.log(index + 1, warmup)
    elif cosine:
        low = optim.lr * optim.min_lr_ratio
        height = (1 + math.cos(math.pi * min(1, (index + 1 - warmup) / decay))) / 2
    else:
        height = 1 if optim.schedule == "WarmupLR" else max(0, total - index) / decay
    return low + (optim.lr - low) * height
