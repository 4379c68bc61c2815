"""Keeps the start of a command short. Most of it goes on importing torch and transformers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from moe_train.progress import progress


@contextmanager
def importing() -> Iterator[None]:
    """Surround slow imports. Their million objects all stay, so no garbage is looked for meanwhile.

    In a process that has frozen objects they are frozen too, and so not walked at its exit either.
    What a library keeps of `sys.stderr` as it is imported must be the real stream.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with progress("importing libraries", takes_streams=False):
            yield
    finally:
        has_frozen = gc.get_freeze_count()
        gc.freeze()
        if not has_frozen:  # which leaves them all in the oldest generation, without a look at any
            gc.unfreeze()
        if was_collecting:
            gc.enable()
