"""Lets fla-core's own kernels run in Triton's interpreter."""

from fla.ops.common import chunk_delta_h
from triton.runtime.autotuner import Autotuner


class _Counter(int):
    """A loop's counter, which is a tensor in a compiled kernel."""

    def to(self, _):
        return self


def install():
    # There is no driver to time the tilings or to name a cache, so the first is taken.
    Autotuner._bench = lambda *_, **__: [0.0]
    Autotuner.check_disk_cache = lambda _, __, ___, tune: tune()
    chunk_delta_h.range = lambda *limits: map(_Counter, range(*limits))
