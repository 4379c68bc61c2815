"""`moe_train.plan`. It checks the config before it imports torch."""

import os
from functools import partial
from typing import TYPE_CHECKING

from moe_train.config.loader import ConfigSource, load_config
from moe_train.config.named_layouts import (
    SINGLE,
    WITHOUT_EXPERT_PARALLEL,
    check_count,
    expert_parallel_suffix,
    job_on,
)
from moe_train.errors import UserError

if TYPE_CHECKING:
    from moe_train.tools.plan.costs import Plan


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
    shown = os.fspath(deepspeed)
    if base.train.expert_parallel > 1:
        shown += f"+ep{base.train.expert_parallel}"
    names = [SINGLE, *WITHOUT_EXPERT_PARALLEL, shown]
    plan_shown = partial(job_on, shown, config, overrides, ranks)
    if plan_shown().layout.deepspeed is None:
        raise UserError(f"{deepspeed} is not a DeepSpeed file or the name of one")
    from moe_train.tools.plan.costs import work_out
    from moe_train.training.setup.origin_choice import with_origin

    job, origin = with_origin(plan_shown)
    inherited = origin.settings(base)
    if suffix := expert_parallel_suffix(job.config, ranks):
        names.insert(-1, f"zero2{suffix}")
    jobs = {name: job_on(name, config, overrides, ranks, inherited) for name in names}
    return work_out(jobs, shown, device, origin)
