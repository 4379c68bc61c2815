"""`moe_train.train`. It checks the config before it imports torch."""

from typing import TYPE_CHECKING

from moe_train.config.deepspeed_file import DeepSpeedSource
from moe_train.config.job import plan_job
from moe_train.config.layout import launched_layout
from moe_train.config.loading import ConfigSource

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
    job, origin = plan_job(config, overrides, layout), None
    from moe_train.training.origin import inherited_settings, open_origin
    from moe_train.training.run import run_job

    if job.config.run.init_from:
        origin = open_origin(job.config.run)
        job = plan_job(config, overrides, layout, inherited_settings(origin))
    return run_job(job, origin)
