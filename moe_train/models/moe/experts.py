"""A layer's routed experts. T tokens of width d each take K of E experts of width n."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_train.records import NOTHING
from moe_train_kernels import swiglu_experts
from moe_train_kernels.destinations import Passes


class Experts(nn.Module):
    """Each parameter is a stack, with the experts along its first dimension.

    A subclass declares its stacks with `torch.empty`, and defines `compute`.
    """

    def __init__(self, experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__()
        self.backend = "auto"  # of the fused op
        self.held = slice(None)  # the experts that this rank has
        self.trained: Tensor | None = None  # [E], unless all of them learn
        self.exchange: Any = None  # under expert parallelism, it brings this rank's tokens

    compute: Callable[..., Tensor]
    """`(hidden [T, d], indices [T, K], weights [T, K], **stacks) -> [T, d]`.

    The stacks come by name, since they may carry adapters or be only this rank's part. An index
    beyond their length is an empty slot, and T may be 0.
    """

    def initial_values(self) -> dict[str, Tensor]:
        """By name, for stacks that do not start at random. Each broadcasts to its stack."""
        return {name: torch.zeros(()) for name in self.stacks() if name.endswith("bias")}

    @property
    def why_unfused(self) -> str | None:
        """None if they run on the fused op."""
        return type(self).__name__

    @property
    def holder(self) -> nn.Module:
        """The module whose own parameters are the stacks."""
        return self

    def stacks(self) -> dict[str, Tensor]:
        return dict(self.holder.named_parameters(recurse=False))

    def forward(
        self,
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        passes: Passes | None = None,
        adapted: Mapping[str, Tensor] = NOTHING,
    ) -> Tensor:
        """`adapted` has tensors to use in place of stacks."""
        if self.trained is not None:
            self.trained = self.trained.to(hidden.device)
        trained = None if self.trained is None else self.trained[self.held]
        stacks = {**self.stacks(), **adapted}
        run = partial(self._run, stacks=stacks, trained=trained, passes=passes)
        if self.exchange is None:
            return run(hidden, indices, weights)
        output: Tensor = self.exchange.around(run, hidden, indices, weights)
        return output

    def _run(self, *routed: Tensor, stacks: dict[str, Tensor], **options: Any) -> Tensor:
        hidden, indices, weights = routed
        given = hidden, weights, *stacks.values()
        zero, hidden, weights, *tensors = _Together.apply(options["trained"], *given)
        output = self.compute(hidden, indices, weights, **dict(zip(stacks, tensors, strict=True)))
        tied: Tensor = output + zero
        return tied


class _Together(torch.autograd.Function):
    """Gives every input a gradient, all at one moment, whichever of them the experts have used.

    Ranks that differed in either would reduce or exchange the wrong tensors together.
    """

    @staticmethod
    def forward(ctx: Any, trained: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trained, views = trained, [tensor.view_as(tensor) for tensor in tensors]
        needed = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(v for v, n in zip(views, needed, strict=True) if not n))
        return tensors[0].new_zeros(()), *views

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights, *stacks = grads
        if ctx.trained is not None:
            stacks = [g * ctx.trained.view(-1, *[1] * (g.ndim - 1)) for g in stacks]
        return None, hidden, weights, *stacks


class SwiGLUExperts(Experts):
    """With the names and shapes that transformers gives them."""

    def __init__(self, experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__(experts, hidden_size, expert_size)
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * expert_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden_size, expert_size))

    compute: Callable[..., Tensor] = staticmethod(swiglu_experts)

    @property
    def why_unfused(self) -> str | None:
        return None if self.compute is swiglu_experts else super().why_unfused

    def _run(self, *routed: Tensor, stacks: dict[str, Tensor], **options: Any) -> Tensor:
        """The op does all that `_Together` does, and skips the work of frozen experts."""
        if self.why_unfused:
            return super()._run(*routed, stacks=stacks, **options)
        return self.compute(*routed, **stacks, backend=self.backend, **options)


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves it empty
