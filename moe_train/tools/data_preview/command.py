"""`moe_train.describe_data`. It checks the config before it imports torch."""

from functools import partial
from typing import TYPE_CHECKING

from moe_train.config.loader import ConfigSource, check_effects
from moe_train.config.named_layouts import SINGLE, check_count, workload_on

if TYPE_CHECKING:
    from moe_train.tools.data_preview.corpus import DataReport


def describe_data(config: ConfigSource = None, *overrides: str, step: int = 1) -> "DataReport":
    """The corpus's statistics and one step's rows, as `moe-train data` prints them."""
    check_count("step", step)
    plan = partial(workload_on, SINGLE, config, overrides, 1)
    early = plan().config  # for its errors, before the slow imports
    check_effects(early, config, overrides)
    early.data.require_training_data()
    from moe_train.tools.data_preview.corpus import describe
    from moe_train.training.setup.origin_choice import with_origin

    return describe(*with_origin(plan), step)
