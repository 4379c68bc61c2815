"""Computes the experts of transformers' own MoE blocks, through its experts interface."""

import copy
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from moe_train.models.moe.experts import Experts
from moe_train.routing.balance import expert_counts
from moe_train_kernels.precision import product_dtype
from moe_train_kernels.recognition import recognise

_IMPLEMENTATION = "moe_train_stack"


class TransformersExperts(Experts):
    """Computes stacks that stay in transformers' module, under their names."""

    def __init__(self, module: nn.Module, *sizes: int) -> None:
        super().__init__(*sizes)
        self._holder = (module,)  # in a tuple, or it would become a child of this module
        self._why_unfused = None
        if isinstance(found := recognise(module), str):
            self._why_unfused = f"they have {found}"
        else:
            self.variant = found

    @property
    def holder(self) -> Any:
        return self._holder[0]

    @property
    def why_unfused(self) -> str | None:
        return self._why_unfused

    @property
    def why_unspread(self) -> str | None:
        has_norm = getattr(self.holder, "has_post_expert_norm", False)
        return "have a norm of their own" if has_norm else None

    @property
    def is_transposed(self) -> bool:
        return bool(self.holder.is_transposed)

    def take_over(self) -> None:
        """Have transformers' module call us. It gets a copy of its config, which may be shared."""
        if self.holder.config._experts_implementation != _IMPLEMENTATION:
            self.holder.stack = self
            self.holder.config = copy.copy(self.holder.config)
            self.holder.config._experts_implementation = {"": _IMPLEMENTATION}

    def compute(self, hidden: Tensor, indices: Tensor, weights: Tensor, **stacks: Tensor) -> Tensor:
        dtype = product_dtype(hidden)  # autocast does not reach a grouped matmul
        stacks = {name: stack.to(dtype) for name, stack in stacks.items()}
        if hidden.is_cuda:  # where that matmul leaves an idle expert's gradient unwritten
            busy = expert_counts(indices.flatten(), len(stacks["down_proj"]))[:, None, None] > 0
            stacks |= {n: x.where(busy, x.detach()) for n, x in stacks.items() if x.ndim == 3}
        view = _View(self.holder, stacks, self._numbers_in(stacks))
        output: Tensor = grouped_mm_experts_forward(view, hidden.to(dtype), indices, weights)
        return output.to(hidden.dtype)

    def _numbers_in(self, stacks: dict[str, Tensor]) -> Tensor | None:
        """Return which of the layer's experts the stacks hold, if they are the selected ones."""
        selected = self.selected_experts
        if selected and len(stacks["down_proj"]) == len(selected.among):
            return selected.numbers
        return None


class _View:
    """Looks like transformers' module, but has other tensors for its stacks."""

    _is_expert_parallel = True  # which has transformers mask the empty slots

    def __init__(
        self, module: nn.Module, stacks: dict[str, Tensor], numbers: Tensor | None
    ) -> None:
        self._module: Any = module
        self._stacks = stacks
        self._numbers = numbers
        self.num_experts = len(stacks["down_proj"])

    def _apply_post_expert_norm(self, output: Tensor, indices: Tensor) -> Any:
        """Apply the module's norm, which may have a row for each expert of the whole layer."""
        numbers = indices if self._numbers is None else self._numbers[indices]
        return self._module._apply_post_expert_norm(output, numbers)

    def __getattr__(self, name: str) -> Any:
        found = self._stacks[name] if name in self._stacks else getattr(self._module, name)
        return MethodType(found.__func__, self) if isinstance(found, MethodType) else found


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    hidden, *routes = *args, *kwargs.values()
    return module.stack.forward(hidden, *routes).to(hidden.dtype)


ExpertsInterface.register(_IMPLEMENTATION, _forward)
