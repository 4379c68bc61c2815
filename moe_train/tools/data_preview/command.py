"""`moe_train.describe_data`. It checks the config before it imports torch."""

from typing import TYPE_CHECKING

from moe_train.arguments import type_checked
from moe_train.config.loader import ConfigSource
from moe_train.config.named_layouts import SINGLE, check_count
from moe_train.startup import importing
from moe_train.training.request import read_request

if TYPE_CHECKING:
    from moe_train.tools.data_preview.corpus import DataReport


@type_checked
def describe_data(config: ConfigSource = None, *overrides: str, step: int = 1) -> "DataReport":
    """Return the corpus's statistics and one step's sequences, as `moe-train data` prints them."""
    check_count("step", step)
    request = read_request(config, overrides).on_layout(SINGLE, ranks=1)
    request.check_trainable()
    with importing():
        from moe_train.tools.data_preview.corpus import describe

    return describe(request, step)
