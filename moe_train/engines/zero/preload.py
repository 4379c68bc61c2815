"""What every rank would do at its start, done once by the process that they are forked from."""

import atexit
import gc

import accelerate  # noqa: F401

from moe_train.engines.zero.private import warm_up

warm_up()
gc.freeze()  # or each collection in a rank walks, and so copies, all that was imported
atexit.register(gc.unfreeze)  # or nanobind, in a newer Triton, lists its frozen objects as leaks
