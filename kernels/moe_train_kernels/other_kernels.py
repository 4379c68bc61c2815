"""Which of other projects' expert kernels may be tried, and the problem as those take it.

They are never dependencies. Each computes plain SwiGLU in 16 bits, with no adapter, and its H has
an order of its own.
"""

from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train_kernels.availability import Unavailable
from moe_train_kernels.slots import slot_positions
from moe_train_kernels.stacks import Problem
from moe_train_kernels.variants import SWIGLU


class Project(NamedTuple):
    module: str
    package: str  # for pip
    capability: tuple[int, int]  # the least that a GPU needs


# By the back end's name.
PROJECTS = {
    "liger": Project("liger_kernel", "liger-kernel", (8, 0)),
    "sonic": Project("sonicmoe", "sonic-moe", (9, 0)),
}


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why that back end cannot run there, without importing it."""
    module, package, capability = PROJECTS[name]
    if find_spec(module) is None:
        return f"it needs {package}"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < capability:
        return f"it needs a GPU of compute capability {capability[0]}.{capability[1]}"
    return None if dtype in (torch.bfloat16, torch.float16) else "it is for bf16 and fp16"


def installed(device: torch.device, dtype: torch.dtype) -> list[str]:
    return [name for name in PROJECTS if not why_not(name, device, dtype)]


def check(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if reason := why_not(name, device, dtype):
        raise Unavailable(reason)


class Filled(NamedTuple):
    """A problem without empty slots: each has gone to the last expert, with no weight."""

    hidden: Tensor
    weights: Tensor  # [T, K] in fp32
    gate_up: Tensor
    down: Tensor
    bounds: Tensor  # [E + 1] in int32
    positions: Tensor  # [T, K] in int32: where each slot stands in the sorted order
    is_taken: Tensor  # [T, K]: which slots were not empty

    @classmethod
    def of(cls, p: Problem) -> "Filled":
        if p.variant != SWIGLU or p.gate_up.rank or p.down.rank:
            raise Unavailable("this expert kernel takes only plain SwiGLU, with no adapter")
        positions = slot_positions(p.order).view(p.weights.shape)
        is_taken = positions < p.bounds[-1]
        bounds = torch.cat([p.bounds[:-1], p.bounds.new_full((1,), len(p.order))])
        return cls(
            hidden=p.hidden.where(is_taken.any(1, keepdim=True), 0),  # padding may hold anything
            weights=p.weights.float().where(is_taken, 0),
            gate_up=p.gate_up.expanded(p.hidden.dtype),
            down=p.down.expanded(p.hidden.dtype),
            bounds=bounds.int(),
            positions=positions.int(),
            is_taken=is_taken,
        )

    def gradients(self, p: Problem, grad_hidden: Tensor, grad_weights: Tensor) -> list[Tensor]:
        """Return what a back end's `backward` does."""
        unused = map(torch.empty_like, (*p.gate_up.factors, *p.down.factors, p.bias))
        return [grad_hidden, grad_weights.view_as(self.weights).where(self.is_taken, 0), *unused]
