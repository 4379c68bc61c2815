"""The dense op and the expert op for a few tokens and no gradients, as in decoding, on a CPU.

Each is one C++ call that reads its arguments where they lie and writes its whole output, so it can
be recorded and replayed. A token's result does not depend on the other tokens, or on the threads.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train_kernels import native
from moe_train_kernels.matrices import Lent, Matrix, Quantized, Weight, borrowed
from moe_train_kernels.native.matrices import Matrices, describe, describe_variant
from moe_train_kernels.variants import Variant

MOST_TOKENS = 128  # with more, packing a matrix pays


class Affine(NamedTuple):
    """A matrix, or a stack of them, with its bias and its adapter's factors A and B."""

    weight: Weight
    bias: Tensor | None
    lora: tuple[Tensor, Tensor] | None
    lora_scale: float


def takes(inputs: Tensor, matrices: Sequence[Weight], others: Sequence[Tensor | None]) -> bool:
    """Return whether an op on inputs [..., in], those matrices and other tensors can run here."""
    if torch.is_grad_enabled() or not native.serves(inputs, dtypes=native.PRODUCT_DTYPES):
        return False
    if not 0 < inputs.shape[:-1].numel() <= MOST_TOKENS:
        return False
    held = (matrix.rows if isinstance(matrix, Quantized) else matrix for matrix in matrices)
    tensors = [tensor for tensor in (*held, *others) if isinstance(tensor, Tensor)]
    is_served = native.serves(*tensors, dtypes={tensor.dtype for tensor in tensors})
    return is_served and not any(0 in matrix.shape for matrix in matrices)


def linear(inputs: Tensor, affine: Affine) -> Tensor:
    """Return the map of inputs [..., in]."""
    output = inputs.new_empty(*inputs.shape[:-1], affine.weight.shape[0])
    sizes = _is_bf16(inputs), inputs.shape[:-1].numel()
    with borrowed(affine.weight) as matrix:
        described = _describe(affine, matrix, is_transposed=False)
        native.call("linear_of_few", *sizes, described, inputs.contiguous(), output)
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
    count = down.weight.shape[0]
    indices = indices.long().contiguous()
    weights = _readable(weights)
    busy = None
    if isinstance(gate_up.weight, Lent) or isinstance(down.weight, Lent):
        busy = torch.isin(torch.arange(count, device=indices.device), indices)
    output = hidden.new_empty(hidden.shape)
    sizes = _is_bf16(hidden), _is_bf16(weights), *indices.shape, count
    with (
        borrowed(gate_up.weight, busy, indices.numel()) as first,
        borrowed(down.weight, busy, indices.numel()) as second,
    ):
        described = (
            _describe(gate_up, first, variant.transposed),
            _describe(down, second, variant.transposed),
            describe_variant(variant),
        )
        tensors = hidden.contiguous(), indices, weights, output
        native.call("experts_of_few", *sizes, *described, *tensors)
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


def _describe(affine: Affine, matrix: Matrix, is_transposed: bool) -> _Affine:
    """Return the map as a kernel's argument, with `matrix` in place of a weight that is lent."""
    if isinstance(matrix, Tensor) and not matrix.is_contiguous() and matrix.mT.is_contiguous():
        return _describe(affine, matrix.mT, not is_transposed)
    rows, columns = matrix.shape[-2:]
    outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
    weight = describe(matrix, torch.float32, is_transposed)
    described = _Affine(outputs, inputs, weight=ctypes.pointer(weight), scale=affine.lora_scale)
    b = bias = None
    if affine.lora and affine.lora[0].numel():
        b = _readable(affine.lora[1])
        described.rank = b.shape[-1]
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
