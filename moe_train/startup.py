"""Keeps the start of a command short. Most of it goes on importing torch and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from moe_train.progress import progress


@contextmanager
def importing() -> Iterator[None]:
    """Surround slow imports. Their million objects all stay, so no garbage is looked for meanwhile.

    In a process that has frozen objects they are frozen too, and so not walked at its exit either.
    What a library keeps of `sys.stderr` as it is imported must be the real stream.
    """
    # In a log, the line would stand before the message for a mistake that needs those imports.
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with progress("importing libraries", takes_streams=False) if is_watched else nullcontext():
            yield
    finally:
        has_frozen = gc.get_freeze_count()
        gc.freeze()
        if not has_frozen:  # which leaves them all in the oldest generation, without a look at any
            gc.unfreeze()
        if was_collecting:
            gc.enable()
