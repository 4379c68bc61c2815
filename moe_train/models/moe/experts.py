"""A layer's routed experts. T tokens of width d each take K of E experts of width n."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_train.models.held_weights import learns, weight_of
from moe_train.models.moe.selected import SELECTED, SelectedExperts
from moe_train_kernels import swiglu_experts
from moe_train_kernels.destinations import Passes
from moe_train_kernels.matrices import Lent, Matrix, Weight, decoded
from moe_train_kernels.precision import product_dtype, sum_dtype
from moe_train_kernels.variants import SWIGLU

INITIAL = "_initial"  # ends the name of a frozen copy of a factor, as that was when the run began
# Off the fused op, how many frozen weights are decoded at once. A GPU wants few, large matmuls.
_DECODED_ON_A_CPU = 2**24
_DECODED_ON_A_GPU = 2**27


class Experts(nn.Module):
    """Each parameter is a stack, with the experts along its first dimension.

    A subclass declares its stacks with `torch.empty`, and defines `compute`.
    """

    is_called = True  # if not, their block computes them itself

    def __init__(self, experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__()
        self.backend = "auto"  # of the fused op
        self.variant = SWIGLU  # what the fused op computes, if they run on it
        self.held = slice(None)  # the experts that this rank has
        self.exchange: Any = None  # under expert parallelism, it brings this rank's tokens
        self.is_rewound = False  # whether its adapters compute as they did when the run began
        # By stack: its adapter's scale, the outputs that this leaves alone, and this step's dropout
        # mask [E, 1, in].
        self.lora_scales: dict[str, float] = {}
        self.lora_left_out: dict[str, slice] = {}
        self.lora_dropout: dict[str, Tensor] = {}

    compute: Callable[..., Tensor]
    """`(hidden [T, d], indices [T, K], weights [T, K], **stacks) -> [T, d]`.

    The stacks come by name, since they may have been decoded, have adapters merged into them, or
    be only some of the experts. An index beyond their length is an empty slot, and T may be 0.
    """

    def initial_values(self) -> dict[str, Tensor]:
        """Return, by name, what broadcasts to each stack that does not start at random."""
        return {name: torch.zeros(()) for name in self.stacks() if name.endswith("bias")}

    @property
    def is_transposed(self) -> bool:
        """Whether its matrices are [E, in, out]."""
        return False

    @property
    def why_unfused(self) -> str | None:
        """What keeps them from the fused op, or None if they run on it."""
        return type(self).__name__

    @property
    def why_unspread(self) -> str | None:
        """What keeps expert parallelism from sharing them out, or None."""
        return None

    @property
    def holder(self) -> nn.Module:
        """The module whose own parameters are the stacks."""
        return self

    @property
    def selected_experts(self) -> SelectedExperts | None:
        return getattr(self.holder, SELECTED, None)

    def stacks(self) -> dict[str, Tensor]:
        """Return the stacks by name, with any adapters' factors, which are sharded as they are."""
        return dict(self.holder.named_parameters(recurse=False))

    def operands(self) -> dict[str, Weight]:
        """Return the `stacks` as the ops take them: a frozen one may be quantised, or elsewhere."""
        return {name: weight_of(self.holder, name) for name in self.stacks()}

    def forward(
        self, hidden: Tensor, indices: Tensor, weights: Tensor, passes: Passes | None = None
    ) -> Tensor:
        added = None
        if selected := self.selected_experts:
            added, indices = selected(hidden, indices, weights, run=self._run)
        run = partial(self._run, self.operands())
        if self.exchange is None:
            output: Tensor = run(hidden, indices, weights, passes)
        else:
            # As the op would on arrival, so that fewer bytes travel.
            hidden = hidden if self.why_unfused else hidden.to(product_dtype(hidden))
            output = self.exchange.around(run, hidden, indices, weights, passes)
        return output if added is None else output + added

    def _run(
        self,
        stacks: dict[str, Any],
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        passes: Passes | None,
    ) -> Tensor:
        if not self.why_unfused:  # the op does all that `_Together` does
            first, second = self.variant.matrices
            biases = None
            if self.variant.biased:
                biases = stacks[f"{first}_bias"], stacks[f"{second}_bias"]
            return swiglu_experts(
                hidden,
                indices,
                weights,
                stacks[first],
                stacks[second],
                backend=self.backend,
                passes=passes,
                gate_up_lora=self._adapter(stacks, first),
                down_lora=self._adapter(stacks, second),
                variant=self.variant,
                biases=biases,
            )
        return self._run_unfused(stacks, hidden, indices, weights)

    def _run_unfused(
        self, stacks: dict[str, Any], hidden: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        """Call `compute`: once, or for large frozen stacks, for a few experts at a time."""
        learning = {name: stack for name, stack in stacks.items() if learns(stack)}
        zero, hidden, weights, *joined = _Together.apply(hidden, weights, *learning.values())
        stacks = stacks | dict(zip(learning, joined, strict=True))
        count = next(iter(stacks.values())).shape[0]
        size = self._experts_at_once(stacks, hidden) or count
        if size >= count:
            tied: Tensor = self._run_some(stacks, slice(0, count), hidden, indices, weights) + zero
            return tied
        output = torch.zeros_like(hidden, dtype=sum_dtype(hidden))
        for some, slots in _slots_of_runs(indices, count, size):
            tokens = slots // indices.shape[1]
            routes = indices.flatten()[slots, None] - some.start, weights.flatten()[slots, None]
            part = self._run_some(stacks, some, hidden[tokens], *routes)
            output = output.index_add(0, tokens, part.to(output.dtype))
        return output.to(hidden.dtype) + zero

    def _experts_at_once(self, stacks: Mapping[str, Weight], hidden: Tensor) -> int | None:
        """Return how many experts' frozen weights may be decoded together, or None for all."""
        frozen = [x.shape for x in stacks.values() if len(x.shape) == 3 and not learns(x)]
        if not frozen or self.why_unspread:  # a norm of their own has a row for every expert
            return None
        room = _DECODED_ON_A_CPU if hidden.is_cpu else _DECODED_ON_A_GPU
        return max(1, room // sum(math.prod(shape[1:]) for shape in frozen))

    def _run_some(
        self, stacks: dict[str, Any], some: slice, hidden: Tensor, *routes: Tensor
    ) -> Tensor:
        """Compute a run of experts. Backward makes any copies of their weights again."""
        is_backward = chain([False], repeat(True))

        def compute(hidden: Tensor, *routes: Tensor) -> Tensor:
            merged = self._merged(stacks, some, hidden, next(is_backward))
            return self.compute(hidden, *routes, **merged)

        makes_copies = any(
            is_adapter_tensor(name) or not isinstance(x, Tensor) or x.itemsize < hidden.itemsize
            for name, x in stacks.items()
        )
        if makes_copies:
            compute = partial(checkpoint, compute, use_reentrant=False)
        return compute(hidden, *routes)

    def _merged(
        self, stacks: dict[str, Any], some: slice, hidden: Tensor, is_backward: bool
    ) -> dict[str, Tensor]:
        """Return a run of experts' part of each stack, decoded and with its adapter added."""
        merged = {}
        with ExitStack() as loans:
            for name, stack in stacks.items():
                if is_adapter_tensor(name):
                    continue
                if isinstance(stack, Lent):
                    matrix = loans.enter_context(_loan_of(stack, some, is_backward))
                    part = decoded(matrix, hidden.dtype, some).clone()  # it outlives the loan
                elif learns(stack):  # even a slice of all of it would copy its gradient
                    part = stack if some == slice(0, len(stack)) else stack[some]
                else:
                    part = decoded(stack, hidden.dtype, some)
                if adapter := self._adapter(stacks, name):
                    change = adapter[1][some] @ adapter[0][some]
                    part = part + (change.mT if self.is_transposed else change)
                merged[name] = part.contiguous()
        return merged

    def _adapter(self, stacks: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor] | None:
        a_name, b_name = factor_names(name)
        if a_name not in stacks:
            return None
        a = stacks[a_name]
        b = stacks[b_name]
        if self.is_rewound:
            a = stacks.get(a_name + INITIAL, a)
            b = stacks[b_name + INITIAL] if b_name + INITIAL in stacks else torch.zeros_like(b)
        b = self.lora_scales[name] * b
        if self.training and not self.is_rewound and name in self.lora_dropout:
            a = (a * self.lora_dropout[name][self.held]).to(a.dtype)
        if name in self.lora_left_out:  # with no gradient, those rows of B stay at their zero
            b[:, self.lora_left_out[name]] = 0
        return a, b


def _loan_of(stack: Lent, some: slice, is_backward: bool) -> AbstractContextManager[Matrix]:
    busy = torch.zeros(stack.shape[0], dtype=torch.bool, device=stack.device)
    busy[some] = True
    return stack.borrow(busy, is_backward, slots=some.stop - some.start)


def _slots_of_runs(indices: Tensor, count: int, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each run of `size` experts that has tokens, with its places in the flat indices."""
    experts, order = indices.flatten().sort(stable=True)
    starts = range(0, count, size)
    bounds = torch.searchsorted(experts, experts.new_tensor([*starts, count])).tolist()
    for start, (first, last) in zip(starts, pairwise(bounds), strict=True):
        if first < last:
            yield slice(start, min(start + size, count)), order[first:last]


def factor_names(stack: str) -> tuple[str, str]:
    """Return the names of the factors of a stack's adapter: A [E, r, in] and B [E, out, r]."""
    return f"lora_A_{stack}", f"lora_B_{stack}"


def initial_factor(module: nn.Module, name: str) -> Tensor:
    """Return a module's factor as it was when the run began: its frozen copy, or else zeros."""
    copy: Tensor | None = getattr(module, name + INITIAL, None)
    return torch.zeros_like(getattr(module, name)) if copy is None else copy


def is_adapter_tensor(name: str) -> bool:
    """Return whether a short or full name is an adapter's: its factors, token rows or ids."""
    return ".lora_" in f".{name}"


class _Together(torch.autograd.Function):
    """Gives every input a gradient, all at one moment, whichever of them the experts have used.

    Ranks that differed in either would reduce or exchange the wrong tensors together.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return a zero to add to the experts' output, and then the tensors."""
        views = [tensor.view_as(tensor) for tensor in tensors]
        pairs = zip(views, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(view for view, needs_grad in pairs if not needs_grad))
        return tensors[0].new_zeros(()), *views

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


class SwiGLUExperts(Experts):
    """The usual experts, with the names and shapes that transformers gives them."""

    def __init__(self, experts: int, hidden_size: int, expert_size: int) -> None:
        super().__init__(experts, hidden_size, expert_size)
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * expert_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden_size, expert_size))

    compute: Callable[..., Tensor] = staticmethod(swiglu_experts)

    @property
    def why_unfused(self) -> str | None:
        return None if self.compute is swiglu_experts else super().why_unfused
