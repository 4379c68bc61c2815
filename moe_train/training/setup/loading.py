"""Shows the progress of filling a model's weights, which can take minutes."""

import logging
import time
from collections.abc import Callable, Iterator

from moe_train.records import Shard

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 15


def with_progress(shards: list[Shard], beat: Callable[[], None]) -> Iterator[Shard]:
    """Yield the shards to be filled, and after each tell the watchdog and, at times, the user."""
    total = sum(shard.values.nbytes for shard in shards)
    done, reported = 0, time.monotonic()
    for shard in shards:
        yield shard
        beat()
        done += shard.values.nbytes
        if time.monotonic() - reported >= _REPORT_SECONDS:
            logger.info("loading the weights: %.0f%%", 100 * done / total)
            reported = time.monotonic()
