"""`moe_train.plan`. It checks the config before it imports torch."""

import os
from functools import partial
from typing import TYPE_CHECKING

from moe_train.config.loading import ConfigSource, load_config
from moe_train.config.named_layouts import (
    SINGLE,
    WITHOUT_EXPERT_PARALLEL,
    check_count,
    expert_parallel_suffix,
    job_on,
)
from moe_train.errors import UserError

if TYPE_CHECKING:
    from moe_train.planning.costs import Plan


def plan(
    config: ConfigSource = None,
    *overrides: str,
    ranks: int | None = None,
    deepspeed: str | os.PathLike[str] = "zero2",
    device: str | None = None,
) -> "Plan":
    """Parameters, FLOPs, memory and checkpoint size, as `moe-train plan` prints them.

    Args:
        ranks: by default 2, or `train.expert_parallel` if that is more, or 1 for an odd batch.
        deepspeed: the bundled name or JSON file whose resolved settings the plan gives.
        device: `cpu` or `cuda`. By default this machine's.
    """
    base = load_config(config, *overrides)
    if ranks is None:
        ranks = max(2 - base.train.batch_size % 2, base.train.expert_parallel)
    check_count("ranks", ranks)
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"device must be cpu or cuda, not {device}")
    suffix = expert_parallel_suffix(base, ranks)
    shown = os.fspath(deepspeed)
    if suffix and base.train.expert_parallel > 1:
        shown += suffix
    names = [SINGLE, *WITHOUT_EXPERT_PARALLEL, *([f"zero2{suffix}"] if suffix else []), shown]
    plans = {name: partial(job_on, name, config, overrides, ranks) for name in names}
    if plans[shown]().layout.deepspeed is None:
        raise UserError(f"{deepspeed} is not a DeepSpeed file or the name of one")
    from moe_train.planning.costs import work_out
    from moe_train.training.origin import inherited_settings, with_origin

    _, origin = with_origin(plans[shown])
    inherited = inherited_settings(origin) if origin else {}
    return work_out({name: plan(inherited) for name, plan in plans.items()}, shown, device, origin)
