"""The experts of a layer that are trained while its stacks stay frozen.

They are copies of their rows, so the other experts have no gradient and no optimizer state. Every
rank holds them, also under expert parallelism, and their rows in the frozen stacks are never used.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

SELECTED = "selected"  # its name in the module that has the stacks


class SelectedExperts(nn.Module):
    """Holds S of a layer's E experts, in stacks of the same names."""

    numbers: Tensor  # [S] `among`, as a checkpoint has it
    places: Tensor  # [E + 1] each expert's place among these, or S

    def __init__(
        self, stacks: Mapping[str, Tensor], numbers: list[int], is_transposed: bool, decays: bool
    ) -> None:
        super().__init__()
        self.among = numbers
        self.is_transposed = is_transposed
        self.decays = decays  # whether weight decay applies to them
        count = len(numbers)
        for name, stack in stacks.items():
            self.register_parameter(name, nn.Parameter(stack.new_empty(count, *stack.shape[1:])))
        experts = len(next(iter(stacks.values())))
        places = torch.full((experts + 1,), count)
        places[numbers] = torch.arange(count)
        self.register_buffer("numbers", torch.tensor(numbers))
        self.register_buffer("places", places, persistent=False)

    def forward(
        self, hidden: Tensor, indices: Tensor, weights: Tensor, *, run: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return these experts' part of the output, and the indices with their slots emptied."""
        experts = len(self.places) - 1
        places = self.places[indices.clamp_max(experts)]
        output = run(dict(self.named_parameters()), hidden, places, weights, None)
        return output, indices.where(places == len(self.numbers), experts)


def is_selected(name: str) -> bool:
    """Return whether a tensor, by its full name, belongs to a `SelectedExperts`."""
    return f".{SELECTED}." in name


def selected_names(stack: str) -> tuple[str, str]:
    """Return the full names of a stack's trained rows, and of their experts' numbers."""
    holder, _, name = stack.rpartition(".")
    return f"{holder}.{SELECTED}.{name}", f"{holder}.{SELECTED}.numbers"
