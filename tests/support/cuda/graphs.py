"""CUDA graphs. A capture leaves memory as it was, and a replay repeats only its kernels."""

import functools
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.cuda import ledger
from tests.support.cuda.tensors import on_host

_capturing = []  # the graph, while it is captured and no kernel is running


class CUDAGraph:
    def __init__(self):
        self.launches = []
        self.earlier_bytes = {}  # of each storage that a kernel was given, by its address

    def replay(self):
        ledger.note_launch("graph")
        with ledger.paused(), torch.no_grad(), torch.autocast("cuda", enabled=False):
            for launch, captured in self.launches:
                for target, source in zip(captured, _on_device(launch()), strict=True):
                    if target is not source:
                        on_host(target).copy_(on_host(source))


@contextmanager
def graph(captured, **_):
    ledger.note_wait("synchronize")
    _capturing.append(captured)
    try:
        with ledger.recording() as during:
            yield
    finally:
        _capturing.pop()
    if during.waits:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    for memory, earlier, _ in captured.earlier_bytes.values():
        memory.copy_(earlier)


def capturable(kernel):
    """Return the kernel as one that a graph can capture, and whose inside no dispatch mode sees."""

    def launch(*args, **kwargs):
        if not (_capturing or torch._C._len_torch_dispatch_stack()):
            return kernel(*args, **kwargs)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return _capture(kernel, args, kwargs) if _capturing else kernel(*args, **kwargs)

    return launch


def _capture(kernel, args, kwargs):
    captured = _capturing.pop()
    try:
        for tensor in _on_device([args, kwargs]):
            storage = on_host(tensor).untyped_storage()
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            captured.earlier_bytes.setdefault(storage.data_ptr(), (memory, memory.clone(), tensor))
        result = kernel(*args, **kwargs)
    finally:
        _capturing.append(captured)
    captured.launches.append((functools.partial(kernel, *args, **kwargs), _on_device(result)))
    return result


def _on_device(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cuda]


def install():
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph=graph,
        is_current_stream_capturing=lambda: bool(_capturing),
        get_sync_debug_mode=lambda: ledger.sync_debug["mode"],
        set_sync_debug_mode=lambda mode: ledger.sync_debug.update(mode=mode),
    )
