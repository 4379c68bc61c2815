"""Chooses the back end of the dense op and the expert op for a few tokens, as in decoding.

Such a back end has `linear(rows, affine)` and `experts(hidden, indices, weights, gate_up, down,
variant)`. It gives no gradients. It reads each busy matrix once, where it lies and in any dtype or
format, and a token's result does not depend on the other tokens.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import silu

from moe_train_kernels import few_tokens_native, native
from moe_train_kernels.affine import Affine
from moe_train_kernels.availability import TOLERANCES, check_on_first_use, noise
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import Format
from moe_train_kernels.matrices import Quantized, Weight, decoded
from moe_train_kernels.selection import is_before_ampere
from moe_train_kernels.triton_tilings import FEW_DENSE_TOKENS, FEW_TOKENS_RANK
from moe_train_kernels.variants import SWIGLU

MOST_TOKENS = 128  # with more, the kernels for training are as fast


def back_end(
    rows: Tensor,
    matrices: Sequence[Weight],
    others: Sequence[Tensor | None],
    rank: int,
    name: str = "auto",
) -> ModuleType | None:
    """Return the back end for an op on rows [T, in], or None if it is no case of a few tokens.

    Args:
        others: the op's other tensors.
        rank: the largest of its adapters'.
        name: of the back end that was asked for.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not 0 < len(rows) <= MOST_TOKENS or any(0 in matrix.shape for matrix in matrices):
        return None
    if rows.is_cuda:
        is_meant = name in ("auto", "triton") and rank <= FEW_TOKENS_RANK
        return _triton() if is_meant and _triton_serves(rows, matrices) else None
    is_meant = name in ("auto", "native")
    return few_tokens_native if is_meant and _native_serves(rows, matrices, others) else None


def dense_back_end(
    rows: Tensor, weight: Weight, bias: Tensor | None, lora: tuple[Tensor, Tensor] | None
) -> ModuleType | None:
    """Return the same for the dense op. On a GPU, a plain matmul is left to torch."""
    is_plain = isinstance(weight, Tensor) and weight.dtype == rows.dtype and not lora
    if rows.is_cuda and (is_plain or len(rows) > FEW_DENSE_TOKENS):
        return None
    return back_end(rows, [weight], [bias, *(lora or ())], len(lora[0]) if lora else 0)


def _native_serves(
    rows: Tensor, matrices: Sequence[Weight], others: Sequence[Tensor | None]
) -> bool:
    held = (matrix.rows if isinstance(matrix, Quantized) else matrix for matrix in matrices)
    tensors = [tensor for tensor in (*held, *others) if isinstance(tensor, Tensor)]
    is_served = native.serves(rows, dtypes=native.PRODUCT_DTYPES)
    return is_served and native.serves(*tensors, dtypes={tensor.dtype for tensor in tensors})


def _triton_serves(rows: Tensor, matrices: Sequence[Weight]) -> bool:
    if rows.dtype not in TOLERANCES or is_before_ampere(rows.device):
        return False
    formats = {x.encoding.format if isinstance(x, Quantized) else None for x in matrices}
    return not any(check_triton(rows.device, rows.dtype, format) for format in formats)


def _triton() -> ModuleType:
    return importlib.import_module("moe_train_kernels.few_tokens_triton")


@functools.cache
def check_triton(device: torch.device, dtype: torch.dtype, format: Format | None) -> str | None:
    """Return why the Triton kernels cannot be used on that format, if they cannot."""
    shapes = (5, 32), (5, 2), (2, 64, 32), (2, 32, 32), (2, 8, 32), (2, 32, 8)
    hidden, weights, *stacks, a, b = (x / 4 for x in noise(device, dtype, *shapes))
    gate_up, down = (quantize(stack, format) if format else stack for stack in stacks)
    dense = quantize(stacks[1][0], format) if format else stacks[1][0]
    indices = torch.arange(10, device=device).view(5, 2) % 3  # 2 is an empty slot

    def ours() -> list[Tensor]:
        affines = Affine(gate_up), Affine(down, lora=(a, b))
        return [
            _triton().experts(hidden, indices, weights, *affines, SWIGLU),
            _triton().linear(hidden, Affine(dense, lora=(a[0], b[0]))),
        ]

    def reference() -> list[Tensor]:
        rows = hidden.float()
        gate, up = (rows @ decoded(gate_up, torch.float32).mT).chunk(2, -1)
        merged = decoded(down, torch.float32) + b.float() @ a.float()
        by_expert = (silu(gate) * up) @ merged.mT
        shares = torch.stack([(weights * (indices == expert)).sum(1) for expert in range(2)])
        return [(shares[..., None] * by_expert).sum(0), rows @ merged[0].T]

    return check_on_first_use("Triton matmul for a few tokens", ours, reference, device, dtype)
