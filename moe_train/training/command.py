"""`moe_train.train`. It checks the config before it imports torch."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from moe_train.config.deepspeed_file import DeepSpeedSource
from moe_train.config.layout import launched_layout
from moe_train.config.loader import ConfigSource, check_effects
from moe_train.config.workload import plan_workload
from moe_train.tracking.notices import showing_notices
from moe_train.training.signals import following_launcher, outliving_output

if TYPE_CHECKING:
    from moe_train.training.run import RunResult

logger = logging.getLogger(__name__)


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
    plan = partial(plan_workload, config, overrides, layout)
    workload = plan()  # for its errors, before the slow imports
    check_effects(workload.config, config, overrides)
    workload.config.data.require_training_data()
    with following_launcher(), outliving_output(), showing_notices():
        for note in workload.notes():
            logger.info("%s", note)
        from moe_train.training.run import run_job
        from moe_train.training.setup.origin_choice import with_origin

        workload, origin = with_origin(plan)
        check_effects(workload.config, config, overrides)  # now that the model is known
        return run_job(workload, origin)
