"""A layer's routed experts. T tokens of width d each take K of E experts of width n."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_train.models.held_weights import weight_of
from moe_train.models.moe.selected import SELECTED, SelectedExperts
from moe_train.models.moe.unfused import UnfusedExperts
from moe_train_kernels import swiglu_experts
from moe_train_kernels.destinations import Passes
from moe_train_kernels.matrices import Weight
from moe_train_kernels.precision import product_dtype
from moe_train_kernels.variants import SWIGLU

INITIAL = "_initial"  # ends the name of a frozen copy of a factor, as that was when the run began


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
        self._given_factors: dict[str, Tensor] = {}  # by name, while they are `adapted`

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
        stacks: dict[str, Tensor] = dict(self.holder.named_parameters(recurse=False))
        # While peft adds its adapter to a stack, that is no parameter.
        adapted = getattr(self.holder, "parametrizations", ())
        return stacks | {name: getattr(self.holder, name) for name in adapted}

    def operands(self) -> dict[str, Weight]:
        """Return the `stacks` as the ops take them: a frozen one may be quantised, or elsewhere."""
        own = {name: weight_of(self.holder, name) for name in self.stacks()}
        return own | self._given_factors

    @contextmanager
    def adapted(self, stack: str, a: Tensor, b: Tensor, scale: float) -> Iterator[None]:
        """Compute for a while with another module's adapter: A [E, r, in] and B [E, out, r]."""
        names = factor_names(stack)
        self._given_factors |= zip(names, (a, b), strict=True)
        self.lora_scales[stack] = scale
        try:
            yield
        finally:
            del self._given_factors[names[0]], self._given_factors[names[1]]
            del self.lora_scales[stack]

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
        if self.why_unfused:
            own = {name: stack for name, stack in stacks.items() if not is_adapter_tensor(name)}
            adapters = {name: pair for name in own if (pair := self._scaled_adapter(stacks, name))}
            is_divisible = not self.why_unspread
            experts = UnfusedExperts(self.compute, own, adapters, self.is_transposed, is_divisible)
            return experts(hidden, indices, weights)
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
            lora_scales=(self.lora_scales.get(first, 1.0), self.lora_scales.get(second, 1.0)),
            variant=self.variant,
            biases=biases,
        )

    def _scaled_adapter(self, stacks: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor] | None:
        factors = self._adapter(stacks, name)
        return factors and (factors[0], self.lora_scales[name] * factors[1])

    def _adapter(self, stacks: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor] | None:
        """Return A and B as this pass uses them, without their scale."""
        a_name, b_name = factor_names(name)
        if a_name not in stacks:
            return None
        a = stacks[a_name]
        b = stacks[b_name]
        if self.is_rewound:
            a = stacks.get(a_name + INITIAL, a)
            b = stacks[b_name + INITIAL] if b_name + INITIAL in stacks else torch.zeros_like(b)
        if self.training and not self.is_rewound and name in self.lora_dropout:
            a = (a * self.lora_dropout[name][self.held]).to(a.dtype)
        if name in self.lora_left_out:  # with no gradient, those rows of B stay at their zero
            b = b.clone()
            b[:, self.lora_left_out[name]] = 0
        return a, b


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
