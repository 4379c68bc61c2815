"""Keeps the start of a command short. Most of it goes on importing torch and transformers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from moe_train.progress import progress


@contextmanager
def importing() -> Iterator[None]:
    """Surround slow imports. Their million objects all stay, so no garbage is looked for meanwhile.

    What a library keeps of `sys.stderr` as it is imported must be the real stream.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with progress("importing libraries", takes_streams=False):
            yield
    finally:
        if not gc.get_freeze_count():  # this makes them all old, without a look at any
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()
