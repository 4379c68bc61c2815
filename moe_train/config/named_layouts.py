"""Layouts by name, as `plan` and `verify` take them: `ddp`, `zero3`, `zero3+ep8+sp2`, `my.json`."""

import math
import re

from moe_train.config.deepspeed_file import BUNDLED, read_deepspeed
from moe_train.config.layout import Layout
from moe_train.config.schema import Config
from moe_train.errors import UserError

SINGLE = "single"
WITHOUT_EXPERT_PARALLEL = ("ddp", "fsdp", "zero0", *BUNDLED)
WITH_EXPERT_PARALLEL = WITHOUT_EXPERT_PARALLEL[1:]
# What `plan` assumes that a rank can send, in GB a second: within its node, and to other nodes.
LINK_SPEED = 200.0
NETWORK_SPEED = 12.5


def named_layout(name: str, ranks: int) -> tuple[Layout, str]:
    """Return the layout of that name, and the override that sets its degrees of parallelism."""
    base, experts, parts = parse_layout(name)
    if base == SINGLE:
        layout = Layout(1)
    elif base in ("ddp", "fsdp"):
        layout = Layout(ranks, fsdp=base == "fsdp")
    elif base in WITHOUT_EXPERT_PARALLEL or base.lower().endswith(".json"):
        layout = Layout(ranks, read_deepspeed(base))
    else:
        raise UserError(
            f"unknown layout {name}; choose from {', '.join(WITHOUT_EXPERT_PARALLEL)} or a "
            "DeepSpeed JSON file, with +epN and +spN after it for expert and sequence parallelism"
        )
    return layout, f"train={{expert_parallel: {experts}, sequence_parallel: {parts}}}"


def parse_layout(name: str) -> tuple[str, int, int]:
    """Return the engine's name, and the degrees of expert and sequence parallelism."""
    found = re.fullmatch(r"(.*?)(?:\+ep(\d+))?(?:\+sp(\d+))?", name, re.S)
    assert found
    return found[1], int(found[2] or 1), int(found[3] or 1)


def layout_name(base: str, experts: int, parts: int) -> str:
    return base + f"+ep{experts}" * (experts > 1) + f"+sp{parts}" * (parts > 1)


def engines_for(ranks: int, on_gpu: bool) -> list[str]:
    """Return the names of the engines that differ on that hardware.

    One rank has nothing to shard, and a CPU has no host to offload to.
    """
    names = (SINGLE, "zero2_offload") if ranks == 1 else WITHOUT_EXPERT_PARALLEL
    return [name for name in names if on_gpu or not name.endswith("_offload")]


def engine_name(layout: Layout) -> str:
    if layout.deepspeed:
        return layout.deepspeed.name
    if layout.fsdp:
        return "fsdp"
    return SINGLE if layout.ranks == 1 else "ddp"


def engine_flags(engine: str) -> tuple[str, ...]:
    """Return the arguments of `moe-train train` that choose the engine of that name."""
    if engine in (SINGLE, "ddp"):
        return ()
    return ("--fsdp",) if engine == "fsdp" else ("--deepspeed", engine)


def expert_parallel_size(config: Config, ranks: int) -> int:
    """Return the config's degree of expert parallelism, or else the largest that fits."""
    size = config.train.expert_parallel
    experts = config.model.moe.experts
    return math.gcd(experts, ranks) if size == 1 and experts else size


def check_count(name: str, count: int) -> None:
    if count < 1:
        raise UserError(f"{name} must be at least 1, not {count}")
