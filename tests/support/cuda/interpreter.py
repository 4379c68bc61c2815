"""Runs Triton's kernels in its interpreter, on the device's memory, each as one launch."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from moe_train_kernels import availability, triton_tilings
from tests.support.cuda.graphs import capturable
from tests.support.cuda.ledger import note_launch
from tests.support.cuda.tensors import on_host


def install():
    # The interpreter takes milliseconds for each program, however few rows that has.
    triton_tilings._NORM_TILE = 2**15
    GridExecutor.__call__ = capturable(GridExecutor.__call__)
    GridExecutor._init_args_hst = _launch
    GridExecutor._restore_args_dev = lambda *_: None
    # It keeps bf16 as integers: it would multiply those, and it truncates where a GPU rounds.
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    combine = InterpreterBuilder.binary_op

    def cast_impl(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, _widened(source), dtype)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def create_dot(builder, a, b, *others):
        return dot(builder, _widened(a), _widened(b), *others)

    def binary_op(builder, left, right, op):
        result = combine(builder, _widened(left), _widened(right), op)
        is_rounded = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return cast_impl(builder, result, tl.bfloat16) if is_rounded else result

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast_impl, create_dot
    InterpreterBuilder.binary_op = binary_op


@contextmanager
def without_arithmetic():
    """Have each kernel write zeros, which is far quicker. A kernel allocates nothing either way."""

    def launch(executor, *args, **kwargs):
        tensors = (x for x in _launch(executor, args, kwargs)[0] if torch.is_tensor(x))
        for tensor in tensors:
            if tensor.is_floating_point() and not tensor.sum().isfinite():  # as new memory is
                tensor.zero_()

    with (
        patch.object(GridExecutor, "__call__", launch),
        patch.object(availability, "self_check", lambda *_: None),
    ):
        yield


def _launch(executor, args, kwargs):
    if any(torch.is_tensor(value) and value.is_cpu for value in (*args, *kwargs.values())):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    note_launch(executor.fn.__name__)
    return on_host(args), {name: on_host(value) for name, value in kwargs.items()}


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
