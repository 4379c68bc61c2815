"""Each token's log-probability of its target, a chunk of tokens at a time, in C++ on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.cross_entropy import linear_loss
from moe_train_kernels.linear import product
from moe_train_kernels.precision import on_device_of, product_dtype

_TOKENS_AT_ONCE = 256


class TokenScores(NamedTuple):
    """Each is [T]. The first two have gradients."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor


def linear_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, scale: float) -> TokenScores:
    """Score targets [T] under the logits `scale * hidden @ weight.T`, of [T, d] and [V, d]."""
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != (len(hidden),):
        given = [list(argument.shape) for argument in (hidden, weight, targets)]
        raise ValueError(f"expected shapes [T, d], [V, d], [T]; got {given}")
    hidden = hidden.to(product_dtype(hidden))
    if not native.serves(hidden, weight, dtypes=native.PRODUCT_DTYPES):
        raise ValueError("linear_log_probs needs the C++ kernels, and fp32 or bf16 on a CPU")
    if ((targets < 0) | (targets >= len(weight))).any():
        raise IndexError(f"a target is outside the {len(weight)} classes")
    keeps_slopes = torch.is_grad_enabled() and hidden.requires_grad and not weight.requires_grad
    targets = targets.long().contiguous()
    return TokenScores(*_LogProbs.apply(hidden, weight, targets, float(scale), keeps_slopes))


class _LogProbs(torch.autograd.Function):
    """A token's log-probability depends on its own hidden state alone, so forward finds that slope.

    Backward then only scales it. A trained weight or a loss on the entropy needs the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, keeps_slopes: bool
    ) -> tuple[Tensor, ...]:
        scores = torch.empty(len(hidden), len(TokenScores._fields), dtype=torch.float32)
        slopes = torch.empty_like(hidden) if keeps_slopes else None
        is_bf16 = hidden.dtype == torch.bfloat16
        with on_device_of(hidden):
            for start in range(0, len(hidden), _TOKENS_AT_ONCE):
                chunk = slice(start, start + _TOKENS_AT_ONCE)
                logits = product(hidden[chunk], weight, is_backward=False).contiguous()
                inputs = logits, targets[chunk], scale, keeps_slopes
                native.call("log_probs", is_bf16, *logits.shape, *inputs, scores[chunk])
                if slopes is not None:
                    slopes[chunk] = product(logits, weight, is_backward=True)
        log_probs, entropy, mean_logits, is_top1 = (column.clone() for column in scores.T)
        is_top1 = is_top1.bool()
        ctx.scale = scale
        ctx.save_for_backward(hidden, weight, targets, slopes)
        ctx.mark_non_differentiable(mean_logits, is_top1)
        ctx.set_materialize_grads(False)
        return log_probs, entropy, mean_logits, is_top1

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, *_: None) -> Any:
        hidden, weight, targets, slopes = ctx.saved_tensors
        if slopes is not None and grad is not None and grad_entropy is None:
            return slopes * (ctx.scale * grad[:, None]), None, None, None, None

        def weighted_scores(logits: Tensor, chunk: slice) -> Tensor:
            all_log_probs = (ctx.scale * logits).log_softmax(1)
            total = logits.new_zeros(len(logits))
            if grad is not None:
                total = total + grad[chunk] * all_log_probs.gather(1, targets[chunk, None])[:, 0]
            if grad_entropy is not None:
                total = total - grad_entropy[chunk] * (all_log_probs.exp() * all_log_probs).sum(1)
            return total

        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[0])
        weight = weight.detach().requires_grad_(ctx.needs_input_grad[1])
        with torch.enable_grad(), on_device_of(hidden):
            linear_loss(hidden, weight, weighted_scores)[0].backward()
        return hidden.grad, weight.grad, None, None, None
