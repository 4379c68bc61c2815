"""The output projection and cross-entropy, a chunk of tokens at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import linear_native, native
from moe_train_kernels.availability import TOLERANCES, check_on_first_use, noise
from moe_train_kernels.linear import product
from moe_train_kernels.matrices import Matrix, Weight, borrowed
from moe_train_kernels.precision import add_product, on_device_of, product_dtype, sum_dtype
from moe_train_kernels.triton_tilings import row_tile

# Logits held at once. A CPU wants them in cache; a GPU wants few, large products.
_CHUNK_LOGITS_CPU = 2**22
CHUNK_LOGITS_GPU = 2**27
_GPU_ALIGNMENT = 16  # elements
_MIN_CHUNK_BYTES = 512  # for each class: with fewer tokens, the weight is read too often
_NARROW = range(32, 513)  # widths at which passes over stored logits would rival the matmuls
_NOTHING_ADDED = None, None

LossOf = Callable[[Tensor, slice], Tensor]


class AddedRows(NamedTuple):
    """Is added to a few rows of the matrix, which then needs no gradient of its own."""

    classes: Tensor  # [S], each at most once
    rows: Tensor  # [S, d]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Weight,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    added: AddedRows | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, in at least fp32.

    Args:
        hidden: [T, d].
        weight: [V, d]. A tensor or, if it is frozen, any form in `matrices.py`.
        targets: [T] class numbers, or `ignore_index`.
        chunk_size: tokens whose logits exist at once; by default chosen from V and the device.
        added: what to add to some rows of `weight`.
        num_classes: if it is below V, the further rows are padding, and have no probability.
    """
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != (len(hidden),):
        given = [list(argument.shape) for argument in (hidden, weight, targets)]
        raise ValueError(f"expected shapes [T, d], [V, d], [T]; got {given}")
    if chunk_size is None:
        chunk_size = _chunk_size(hidden, weight)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    fused = loss_kernel(hidden.device, product_dtype(hidden)) == "triton"
    classes = targets.long().where(targets != ignore_index, -1).contiguous()
    num_classes = min(num_classes or weight.shape[0], weight.shape[0])
    if (
        hidden.is_cpu
        and ((classes >= num_classes) | ((targets < 0) & (targets != ignore_index))).any()
    ):
        raise IndexError(f"a target is outside the {num_classes} classes")
    chunking = _Chunking(chunk_size, torch.is_grad_enabled(), fused)
    loss: Tensor = _LinearCrossEntropy.apply(
        hidden, weight, *(added or _NOTHING_ADDED), classes, num_classes, chunking
    )
    return loss


def linear_loss(
    hidden: Tensor, weight: Weight, loss_of: LossOf, added: AddedRows | None = None
) -> tuple[Tensor, Tensor]:
    """Any loss on `hidden @ weight.T` that has a term for each token, also in chunks.

    `loss_of` takes a chunk's logits, in at least fp32, and which tokens they are. The results are
    the sum, and its terms [T] without a gradient.
    """
    chunking = _Chunking(_chunk_size(hidden, weight), torch.is_grad_enabled(), fused=False)
    results: tuple[Tensor, Tensor] = _LinearLoss.apply(
        hidden, weight, *(added or _NOTHING_ADDED), loss_of, chunking
    )
    return results


class _Chunking(NamedTuple):
    size: int  # tokens
    grad_enabled: bool  # in the caller; a function's forward always runs without
    fused: bool  # whether Triton scores the logits


def _chunk_size(hidden: Tensor, weight: Weight) -> int:
    logits = _CHUNK_LOGITS_CPU if hidden.is_cpu else CHUNK_LOGITS_GPU
    return max(_MIN_CHUNK_BYTES // product_dtype(hidden).itemsize, logits // weight.shape[0])


@torch.compiler.assume_constant_result
def loss_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """`native`, `triton` or `torch`: what turns logits into losses and their gradients."""
    if device.type == "cuda":
        return "triton" if dtype in TOLERANCES and not check_triton(device, dtype) else "torch"
    wide = torch.promote_types(dtype, torch.float32)
    return "native" if native.serves(torch.empty(0, dtype=wide, device=device)) else "torch"


@functools.cache
def check_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the fused kernel cannot be used, if it cannot."""

    def run(fused: bool) -> list[Tensor]:
        inputs = noise(device, dtype, (5, 16), (4200, 16))  # more classes than one tile has
        wide = [x.to(dtype if fused else torch.float32).requires_grad_() for x in inputs]
        targets = torch.arange(-1, 4199, 1000, device=device)
        chunking = _Chunking(3, True, fused)
        loss = _LinearCrossEntropy.apply(*wide, *_NOTHING_ADDED, targets, 4200, chunking)
        return [loss, *torch.autograd.grad(loss, wide)]

    return check_on_first_use(
        "Triton cross-entropy", lambda: run(True), lambda: run(False), device, dtype
    )


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so forward can finish both gradients while it has a chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Weight,
        added_classes: Tensor | None,
        added_rows: Tensor | None,
        classes: Tensor,
        num_classes: int,
        chunking: _Chunking,
    ) -> Tensor:
        if added_rows is None and isinstance(weight, Tensor) and _is_narrow(hidden, weight):
            return _in_one_call(ctx, hidden, weight, classes, num_classes, chunking).sum()
        kernel = _score_in_triton if chunking.fused else _score

        def score(logits: Tensor, chunk: slice, losses: Tensor, differentiate: bool) -> Tensor:
            if num_classes < weight.shape[0]:
                logits[:, num_classes:] = -torch.inf
            return kernel(logits, classes[chunk], losses, differentiate)

        return _in_chunks(ctx, hidden, weight, added_classes, added_rows, score, chunking).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_gradients(ctx, grad), None, None, None


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Weight,
        added_classes: Tensor | None,
        added_rows: Tensor | None,
        loss_of: LossOf,
        chunking: _Chunking,
    ) -> tuple[Tensor, Tensor]:
        def score(logits: Tensor, chunk: slice, losses: Tensor, differentiate: bool) -> Tensor:
            wide = logits.to(losses.dtype).detach().requires_grad_(differentiate)
            with torch.enable_grad():
                total = (terms := loss_of(wide, chunk)).sum()
            losses.copy_(terms)
            return logits.copy_(torch.autograd.grad(total, wide)[0]) if differentiate else logits

        losses = _in_chunks(ctx, hidden, weight, added_classes, added_rows, score, chunking)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_gradients(ctx, grad), None, None


def _scaled_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    return [None if saved is None else saved * grad for saved in ctx.saved_tensors]


def _zero_gradients(
    ctx: Any, inputs: Sequence[Weight | None], dtype: torch.dtype, grad_enabled: bool
) -> list[Tensor | None]:
    """Return zeros for those of a function's first inputs that need a gradient."""
    return [
        torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
        if tensor is not None and grad_enabled and needed
        else None
        for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
    ]


def _is_narrow(hidden: Tensor, weight: Tensor) -> bool:
    """Return whether one C++ call takes the whole loss. It would not widen a 16-bit weight."""
    dtype = product_dtype(hidden)
    is_served = native.serves(hidden, weight, dtypes=native.PRODUCT_DTYPES)
    suits_dtype = dtype in native.PRODUCT_DTYPES and weight.itemsize >= dtype.itemsize
    return is_served and suits_dtype and hidden.shape[1] in _NARROW


def _in_one_call(
    ctx: Any, hidden: Tensor, weight: Tensor, classes: Tensor, num_classes: int, chunking: _Chunking
) -> Tensor:
    """Do what `_in_chunks` does, without storing a logit."""
    dtype = product_dtype(hidden)
    grads = _zero_gradients(ctx, (hidden, weight), torch.float32, chunking.grad_enabled)
    losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
    sizes = dtype == torch.bfloat16, *hidden.shape, num_classes, chunking.size
    operands = (tensor.to(dtype).contiguous() for tensor in (hidden, weight))
    native.call("output_loss", *sizes, *operands, classes, losses, *grads)
    ctx.save_for_backward(*grads, *_NOTHING_ADDED)
    return losses


def _in_chunks(
    ctx: Any,
    hidden: Tensor,
    weight: Weight,
    added_classes: Tensor | None,
    added_rows: Tensor | None,
    score: Callable[[Tensor, slice, Tensor, bool], Tensor],
    chunking: _Chunking,
) -> Tensor:
    """Return each token's loss, and save the gradients of their sum for the four tensors."""
    chunk_size, grad_enabled, fused = chunking
    dtype, wide = product_dtype(hidden), sum_dtype(hidden)
    inputs = hidden, weight, added_classes, added_rows
    grad_hidden, grad_weight, _, grad_rows = grads = _zero_gradients(
        ctx, inputs, wide, grad_enabled
    )
    added = None
    if added_classes is not None and added_rows is not None:
        added = AddedRows(added_classes, added_rows.to(dtype))
    hidden = hidden.to(dtype)
    classes = weight.shape[0]
    losses = hidden.new_empty(len(hidden), dtype=wide)
    room = hidden.new_empty(min(chunk_size, len(hidden)), _logit_stride(hidden, classes))
    room = room[:, :classes]
    differentiate = any(grad is not None for grad in grads)

    with on_device_of(hidden), borrowed(weight) as matrix:
        blocks = _blocks(matrix, dtype)
        for start in range(0, len(hidden), chunk_size):
            chunk, logits = slice(start, start + chunk_size), room[: len(hidden) - start]
            for block, part in blocks:
                _project(hidden[chunk], part, logits[:, block])
            if added:
                logits.index_add_(1, added.classes, hidden[chunk] @ added.rows.T)
            grad_logits = score(logits, chunk, losses[chunk], differentiate)
            if grad_hidden is not None:
                for block, part in blocks:
                    grad_hidden[chunk].add_(_project_back(grad_logits[:, block], part))
            if added and grad_hidden is not None:
                grad_hidden[chunk].add_(grad_logits[:, added.classes] @ added.rows)
            if added and grad_rows is not None:
                add_product(grad_rows, grad_logits[:, added.classes].T, hidden[chunk])
            if grad_weight is not None and fused and dtype != wide:
                for block, _ in blocks:
                    total = grad_weight[block]
                    torch.addmm(total, grad_logits[:, block].T, hidden[chunk], wide, out=total)
            elif grad_weight is not None and linear_native.takes(grad_logits, grad_weight):
                linear_native.add_weight_gradient(grad_weight, grad_logits, hidden[chunk])
            elif grad_weight is not None:
                add_product(grad_weight, grad_logits.T, hidden[chunk])

    ctx.save_for_backward(*grads)
    return losses


def _blocks(matrix: Matrix, dtype: torch.dtype) -> list[tuple[slice, Matrix]]:
    """Return the runs of classes that are multiplied at once, each with its rows of the matrix.

    One that is held in fewer bits than `dtype` stays so, and is decoded as it is multiplied.
    """
    if not isinstance(matrix, Tensor) or matrix.itemsize < dtype.itemsize:
        return [(slice(None), matrix)]
    matrix = matrix.to(dtype)
    classes = size = len(matrix)
    # A GPU's fast matmuls need aligned sizes, so the last few of an odd vocabulary go apart.
    if matrix.is_cuda and classes > _GPU_ALIGNMENT:
        size -= classes % _GPU_ALIGNMENT
    runs = [slice(start, start + size) for start in range(0, classes, size)]
    return [(run, matrix[run]) for run in runs]


def _logit_stride(hidden: Tensor, classes: int) -> int:
    if hidden.is_cuda:
        return classes + -classes % _GPU_ALIGNMENT
    # Rows a power of two apart would compete for the same few lines of a CPU's cache.
    return classes + 64 // hidden.itemsize * native.serves(hidden, dtypes=native.PRODUCT_DTYPES)


def _takes_native(rows: Tensor, matrix: Matrix) -> bool:
    """In fp32 BLAS is slower at these shapes, and on AMD's AVX-512 it is half as fast."""
    is_ready = isinstance(matrix, Tensor) and matrix.dtype == rows.dtype
    return (rows.dtype == torch.float32 or not is_ready) and linear_native.takes(rows, matrix)


def _project_back(grad_logits: Tensor, matrix: Matrix) -> Tensor:
    multiply = linear_native.product if _takes_native(grad_logits, matrix) else product
    return multiply(grad_logits, matrix, is_backward=True)


def _project(hidden: Tensor, matrix: Matrix, logits: Tensor) -> None:
    if _takes_native(hidden, matrix):
        linear_native.product(hidden, matrix, is_backward=False, out=logits)
    elif isinstance(matrix, Tensor) and matrix.dtype == hidden.dtype:
        torch.mm(hidden, matrix.T, out=logits)
    else:
        logits.copy_(product(hidden, matrix, is_backward=False))


def _score(logits: Tensor, classes: Tensor, losses: Tensor, differentiate: bool) -> Tensor:
    """Write each row's loss, 0 if its class is -1. If `differentiate`, return the gradient."""
    if native.serves(losses):
        is_bf16 = logits.dtype == torch.bfloat16
        rows = logits if is_bf16 else logits.float()
        sizes = *rows.shape, rows.stride(0)
        native.call("cross_entropy", is_bf16, *sizes, rows[0], classes, losses, differentiate)
        return logits.copy_(rows)  # nothing, but for fp16
    scored, classes = classes[:, None] >= 0, classes[:, None].clamp_min(0)
    log_probabilities = logits.log_softmax(1, dtype=losses.dtype)
    losses.copy_(-log_probabilities.gather(1, classes).where(scored, 0).flatten())
    if not differentiate:
        return logits
    counted = scored.to(losses.dtype)
    gradient = log_probabilities.exp_().mul_(counted).scatter_add_(1, classes, -counted)
    return gradient.to(logits.dtype)


def _score_in_triton(
    logits: Tensor, classes: Tensor, losses: Tensor, differentiate: bool
) -> Tensor:
    from moe_train_kernels.triton_kernels import cross_entropy

    m, n = row_tile(logits.shape[1])
    launch = cross_entropy[(-(-len(logits) // m),)]
    sizes = *logits.shape, logits.stride(0)
    launch(logits, classes, losses, *sizes, GRADIENT=differentiate, BM=m, BN=n, num_warps=16)
    return logits
