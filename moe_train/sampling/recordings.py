"""The two forms in which a step runs without its Python: a CUDA graph, and a list of calls."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from moe_train.sampling.step_trace import Op, Trace, aten, new_tensors

T = TypeVar("T")

_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty
_CONSTANTS = aten.arange, aten.full, aten.ones, aten.scalar_tensor, aten.zeros
_COPIES = aten.clone, aten._to_copy


class CudaGraph(Generic[T]):
    """A step's kernels, captured. Capturing runs the step's Python, and none of its kernels."""

    def __init__(self, step: Callable[[], T], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # The default mode would fail on what other threads ask of CUDA, such as NCCL's watchdog.
        capture = torch.cuda.graph(
            self._graph, stream=_capture_stream(device), capture_error_mode="thread_local"
        )
        with torch.cuda.device(device), capture:
            self._outputs = step()

    def __call__(self) -> T:
        self._graph.replay()
        return self._outputs


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, since cuBLAS keeps a workspace for each for good."""
    return torch.cuda.Stream(device)


class CallList(Generic[T]):
    """A traced step's calls on a CPU, each of which writes where it wrote in the trace."""

    def __init__(self, trace: Trace, outputs: T) -> None:
        self._trace = trace  # which owns the memory
        self._outputs = outputs
        self._calls = [
            _in_place(call) if isinstance(call, Op) else call
            for call in trace.calls
            if not (isinstance(call, Op) and call.function.overloadpacket in _ALLOCATIONS)
        ]

    def __call__(self) -> T:
        # The trace has the casts of an autocast already.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for call in self._calls:
                call()
        return self._outputs


def _in_place(op: Op) -> Callable[[], object]:
    """Return a call that computes an op into the tensors that it gave before."""
    function, args, kwargs, results = op
    if not results:
        return partial(function.op, *args, **kwargs)
    if function.overloadpacket in _COPIES:
        return partial(results[0].copy_, args[0])
    if function.overloadpacket in _CONSTANTS:
        return partial(results[0].copy_, function(*args, **kwargs))
    variant, names = _out_variant(function)
    if variant and len(names) == len(results):
        return partial(variant.op, *args, **kwargs, **dict(zip(names, results, strict=True)))
    return partial(_compute_and_copy, op)


@functools.cache
def _out_variant(function: Any) -> tuple[Any, list[str]]:
    """Return the overload of an op that takes its results as arguments, if any, and their names."""
    inputs = [(argument.name, str(argument.type)) for argument in function._schema.arguments]
    for name in function.overloadpacket.overloads():
        variant = getattr(function.overloadpacket, name)
        arguments = variant._schema.arguments
        outputs = [x.name for x in arguments if x.is_out and str(x.type) == "Tensor"]
        others = [(x.name, str(x.type)) for x in arguments if x.name not in outputs]
        if outputs and others == inputs:
            return variant, outputs
    return None, []


def _compute_and_copy(op: Op) -> None:
    returned = op.function(*op.args, **op.kwargs)
    computed = new_tensors(returned, op.args, op.kwargs)
    for result, values in zip(op.results, computed, strict=True):
        result.copy_(values)
