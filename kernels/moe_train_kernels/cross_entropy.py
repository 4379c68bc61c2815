"""The output projection and cross-entropy, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.precision import product_dtype, sum_dtype

# Logits held at once. A CPU wants them in cache; a GPU wants few, large products.
_CHUNK_LOGITS_CPU = 2**22
_CHUNK_LOGITS_GPU = 2**26
_MIN_CHUNK_TOKENS = 128


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    chunk_size: int | None = None,
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, in at least fp32.

    Args:
        hidden: [T, d].
        weight: [V, d].
        targets: [T] class numbers, or `ignore_index`.
        chunk_size: tokens whose logits exist at once; by default chosen from V and the device.
    """
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != (len(hidden),):
        given = [list(tensor.shape) for tensor in (hidden, weight, targets)]
        raise ValueError(f"expected shapes [T, d], [V, d], [T]; got {given}")
    if chunk_size is None:
        logits = _CHUNK_LOGITS_CPU if hidden.is_cpu else _CHUNK_LOGITS_GPU
        chunk_size = max(_MIN_CHUNK_TOKENS, logits // len(weight))
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    loss: Tensor = _LinearCrossEntropy.apply(
        hidden, weight, targets, ignore_index, chunk_size, torch.is_grad_enabled()
    )
    return loss


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so forward can finish both gradients while it has a chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        ignore_index: int,
        chunk_size: int,
        grad_enabled: bool,
    ) -> Tensor:
        dtype, wide = product_dtype(hidden), sum_dtype(hidden)
        grad_hidden, grad_weight = (
            tensor.new_zeros(tensor.shape, dtype=wide) if grad_enabled and needed else None
            for tensor, needed in zip((hidden, weight), ctx.needs_input_grad[:2], strict=True)
        )
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        classes = targets.long().where(targets != ignore_index, -1).contiguous()
        if (
            hidden.is_cpu
            and ((classes >= len(weight)) | ((targets < 0) & (targets != ignore_index))).any()
        ):
            raise IndexError(f"a target is outside the {len(weight)} classes")
        losses = hidden.new_empty(len(hidden), dtype=wide)
        # Rows a power of two apart would compete for the same few lines of a CPU's cache.
        stride = len(weight) + 16 * hidden.is_cpu
        room = hidden.new_empty(min(chunk_size, len(hidden)), stride)[:, : len(weight)]
        differentiate = grad_hidden is not None or grad_weight is not None

        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), chunk_size):
                chunk = slice(start, start + chunk_size)
                logits = _project(hidden[chunk], weight, room[: len(hidden) - start])
                grad_logits = _score(logits, classes[chunk], losses[chunk], differentiate)
                if grad_hidden is not None:
                    grad_hidden[chunk] = grad_logits @ weight
                if grad_weight is not None and dtype == wide:
                    grad_weight.addmm_(grad_logits.T, hidden[chunk])
                elif grad_weight is not None:
                    grad_weight += grad_logits.T @ hidden[chunk]

        ctx.save_for_backward(grad_hidden, grad_weight)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if saved is None else saved * grad for saved in ctx.saved_tensors)
        return *grads, None, None, None, None


def _project(hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
    if not native.serves(hidden, weight):
        return torch.mm(hidden, weight.T, out=logits)
    sizes = *logits.shape, logits.stride(0), hidden.shape[1]
    native.call("project", *sizes, hidden.contiguous(), weight.contiguous(), logits[0])
    return logits


def _score(logits: Tensor, classes: Tensor, losses: Tensor, differentiate: bool) -> Tensor:
    """Write each row's loss, 0 if its class is -1. If `differentiate`, return the gradient."""
    if native.serves(logits):
        sizes = *logits.shape, logits.stride(0)
        native.call("cross_entropy", *sizes, logits[0], classes, losses, differentiate)
        return logits
    scored, classes = classes[:, None] >= 0, classes[:, None].clamp_min(0)
    log_probabilities = logits.log_softmax(1, dtype=losses.dtype)
    losses.copy_(-log_probabilities.gather(1, classes).where(scored, 0).flatten())
    if not differentiate:
        return logits
    counted = scored.to(losses.dtype)
    gradient = log_probabilities.exp_().mul_(counted).scatter_add_(1, classes, -counted)
    return gradient.to(logits.dtype)
