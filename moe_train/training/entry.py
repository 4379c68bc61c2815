"""`moe_train.train`. It checks the config before it imports torch."""

from functools import partial
from typing import TYPE_CHECKING

from moe_train.config.deepspeed_file import DeepSpeedSource
from moe_train.config.job import plan_job
from moe_train.config.layout import launched_layout
from moe_train.config.loader import ConfigSource

if TYPE_CHECKING:
    from moe_train.training.run import RunResult


def train(
    config: ConfigSource = None,
    *overrides: str,
    deepspeed: DeepSpeedSource | None = None,
    fsdp: bool = False,
) -> "RunResult":
    """Train a model, as `moe-train train` does. Under a launcher, call it on every rank.

    Args:
        config: a preset's name, a YAML file, a mapping or a `Config`. By default `tiny`.
        overrides: `key=value` strings.
        deepspeed: a bundled DeepSpeed file's name, a JSON file, or its content as a mapping.
        fsdp: shard the model with FSDP2.
    """
    layout = launched_layout(deepspeed, fsdp)
    plan = partial(plan_job, config, overrides, layout)
    plan()  # for its errors, before the slow imports
    from moe_train.training.run import run_job
    from moe_train.training.setup.origin_choice import with_origin

    return run_job(*with_origin(plan))
