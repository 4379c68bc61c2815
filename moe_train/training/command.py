"""`moe_train.train`. It checks its arguments before it imports torch."""

import gc
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from moe_train.arguments import type_checked
from moe_train.config.deepspeed_file import DeepSpeedSource
from moe_train.config.layout import launched_layout
from moe_train.config.loader import ConfigSource
from moe_train.data.given_rows import as_locations
from moe_train.errors import UserError
from moe_train.startup import importing
from moe_train.tracking.feed import standing_by
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.trackers import chosen_trackers
from moe_train.training.request import read_request
from moe_train.training.signals import following_launcher, outliving_output

if TYPE_CHECKING:
    from moe_train.training.run import RunResult

logger = logging.getLogger(__name__)

_COLLECTIONS_PER_FULL_ONE = 1000


@type_checked
def train(
    config: ConfigSource = None,
    *overrides: str,
    data: object = None,
    validation: object = None,
    deepspeed: DeepSpeedSource | None = None,
    fsdp: bool = False,
) -> "RunResult":
    """Train a model, as `moe-train train` does. Under a launcher, call it on every rank.

    Args:
        config: a preset's name, a YAML file, a run, a mapping or a `Config`. By default `tiny`.
        overrides: `key=value` strings.
        data: the training data, in place of the config's: a `datasets.Dataset`, a list of rows,
            or paths.
        validation: the validation data, likewise.
        deepspeed: a bundled DeepSpeed file's name, a JSON file, or its content as a mapping.
        fsdp: shard the model with FSDP2.
    """
    overrides = _with_data(overrides, "data.train", "data", data)
    overrides = _with_data(overrides, "data.val", "validation", validation)
    request = read_request(config, overrides, launched_layout(deepspeed, fsdp))
    request.check_trainable()
    if request.draft.config.model.pretrained:
        _ask_for_huge_pages()
    is_first = os.environ.get("RANK", "0") == "0"
    trackers = chosen_trackers(request.draft.config.log) if is_first else []
    with (
        following_launcher(),
        outliving_output(),
        showing_notices(),
        _few_full_collections(),
        standing_by(trackers),
    ):
        for note in request.notes():
            logger.info("%s", note)
        with importing():
            from moe_train.training.run import run_training

        return run_training(request)


def _ask_for_huge_pages() -> None:
    """Make new memory a third as costly, for a model so wide that it gives its activations back.

    torch reads the variable once, as it makes its first tensor.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def _few_full_collections() -> Iterator[None]:
    """Keep Python from walking all its objects again and again as a run's start creates them."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _COLLECTIONS_PER_FULL_ONE))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _with_data(
    overrides: tuple[str, ...], key: str, argument: str, data: object
) -> tuple[str, ...]:
    """Put an override for the data first, so that others can still set the keys of its source."""
    if data is None:
        return overrides
    if any(override.startswith(f"{key}=") for override in overrides):
        raise UserError(f"{argument}= and the override {key}= each give the data; keep one")
    paths = json.dumps(as_locations(data, argument), ensure_ascii=False)
    return f"{key}={paths}", *overrides
