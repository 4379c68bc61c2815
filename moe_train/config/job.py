"""A config together with its layout, checked before anything slow is imported."""

import os
from typing import NamedTuple

from moe_train.config.batching import Batching, plan_batching
from moe_train.config.deepspeed_file import DeepSpeedFile, DeepSpeedSource, read_deepspeed
from moe_train.config.loading import ConfigSource, load_with_fixed, source_name
from moe_train.config.schema import Config
from moe_train.errors import UserError


class Job(NamedTuple):
    name: str  # of the preset or file
    config: Config
    batching: Batching
    deepspeed: DeepSpeedFile | None


def plan_job(
    source: ConfigSource, overrides: tuple[str, ...], deepspeed: DeepSpeedSource | None
) -> Job:
    for option in ("fsdp", "deepspeed"):
        if os.environ.get(f"ACCELERATE_USE_{option.upper()}", "").lower() == "true":
            raise UserError(
                f"accelerate's --use_{option} is not supported; shard with --deepspeed zero3"
            )
    file = None if deepspeed is None else read_deepspeed(deepspeed)
    fixed = file.fixed_settings() if file else {}
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        in_file, origin = fixed.get("train.precision", (precision, ""))
        if in_file != precision:
            raise UserError(f"accelerate asks for {precision}, but {origin} says {in_file}")
        fixed["train.precision"] = precision, "accelerate's --mixed_precision"
    config = load_with_fixed(source, overrides, fixed)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if file:
        file.settle_accumulation(config, ranks)
    return Job(source_name(source), config, plan_batching(config, ranks), file)
