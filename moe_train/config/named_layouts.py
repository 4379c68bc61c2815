"""Layouts by name, as `plan` and `verify` take them: `ddp`, `zero3`, `zero2+ep2`, `my.json`."""

import math
import re

from moe_train.config.deepspeed_file import BUNDLED, read_deepspeed
from moe_train.config.job import Inherited, Job, plan_job
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource
from moe_train.config.schema import Config
from moe_train.errors import UserError

SINGLE = "single"
WITHOUT_EXPERT_PARALLEL = ("ddp", "fsdp", "zero0", *BUNDLED)
WITH_EXPERT_PARALLEL = ("zero0", "zero1", "zero2", "zero2_offload")


def job_on(
    name: str,
    source: ConfigSource,
    overrides: tuple[str, ...],
    ranks: int,
    inherited: Inherited | None = None,
) -> Job:
    layout, own = named_layout(name, ranks)
    return plan_job(source, (*overrides, own), layout, inherited)


def named_layout(name: str, ranks: int) -> tuple[Layout, str]:
    """And the override that goes with it."""
    found = re.fullmatch(r"(.+)\+ep(\d+)", name)
    base, size = found.groups() if found else (name, 1)
    if base == SINGLE:
        layout = Layout(1)
    elif base in ("ddp", "fsdp"):
        layout = Layout(ranks, fsdp=base == "fsdp")
    elif base in WITHOUT_EXPERT_PARALLEL or base.lower().endswith(".json"):
        layout = Layout(ranks, read_deepspeed(base))
    else:
        raise UserError(
            f"unknown layout {name}; choose from {', '.join(WITHOUT_EXPERT_PARALLEL)} or a "
            "DeepSpeed JSON file, with +epN after it for expert parallelism"
        )
    return layout, f"train.expert_parallel={size}"


def expert_parallel_suffix(config: Config, ranks: int) -> str | None:
    """For the config's own degree of expert parallelism, or else the largest that fits."""
    size = config.train.expert_parallel
    if size == 1 and config.model.moe.experts:
        size = math.gcd(config.model.moe.experts, ranks)
    return f"+ep{size}" if size > 1 else None


def check_count(name: str, count: int) -> None:
    if count < 1:
        raise UserError(f"{name} must be at least 1, not {count}")
