"""The ops of `few_tokens.py` in C++, for fp32 and bf16 on a CPU.

Each is one call that reads its arguments where they lie and writes its whole output, so it can be
recorded and replayed. A token's result does not depend on the threads.
"""

import ctypes

import torch
from torch import Tensor

from moe_train_kernels import native
from moe_train_kernels.affine import Affine
from moe_train_kernels.native.matrices import Matrices, describe, describe_variant
from moe_train_kernels.variants import Variant


def linear(rows: Tensor, affine: Affine) -> Tensor:
    """Return the map of rows [T, in]."""
    output = rows.new_empty(len(rows), affine.outputs)
    sizes = _is_bf16(rows), len(rows)
    native.call("linear_of_few", *sizes, _describe(affine), rows.contiguous(), output)
    return output


def experts(
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Affine,
    down: Affine,
    variant: Variant,
) -> Tensor:
    """Return what `swiglu_experts` does."""
    output = hidden.new_empty(hidden.shape)
    sizes = _is_bf16(hidden), _is_bf16(weights), *indices.shape, down.matrix.shape[0]
    described = _describe(gate_up), _describe(down), describe_variant(variant)
    routed = hidden.contiguous(), indices.long().contiguous(), _readable(weights)
    native.call("experts_of_few", *sizes, *described, *routed, output)
    return output


class _Numbers(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), ("is_bf16", ctypes.c_int64))


class _Affine(ctypes.Structure):
    """It has the layout of `Affine` in few_tokens.cpp."""

    _fields_ = (
        ("outputs", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("weight", ctypes.POINTER(Matrices)),
        ("a", ctypes.POINTER(Matrices)),
        ("b", _Numbers),
        ("bias", _Numbers),
        ("scale", ctypes.c_float),
    )
    owners: tuple[Tensor | None, ...]  # of the memory that `b` and `bias` point at


def _describe(affine: Affine) -> _Affine:
    """Return the map as a kernel's argument."""
    affine = affine.as_stored()
    weight = ctypes.pointer(describe(affine.matrix, torch.float32, affine.is_transposed))
    described = _Affine(affine.outputs, affine.inputs, affine.rank, weight, scale=affine.lora_scale)
    b = bias = None
    if affine.lora and affine.rank:
        b = _readable(affine.lora[1])
        described.a = ctypes.pointer(describe(affine.lora[0], torch.float32))
        described.b = _Numbers(b.data_ptr(), _is_bf16(b))
    if affine.bias is not None:
        bias = _readable(affine.bias)
        described.bias = _Numbers(bias.data_ptr(), _is_bf16(bias))
    described.owners = b, bias
    return described


def _readable(tensor: Tensor) -> Tensor:
    """Return it as contiguous fp32 or bf16."""
    return (tensor if _is_bf16(tensor) else tensor.float()).contiguous()


def _is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16
