"""The few experts of a layer that are trained, apart from its frozen stacks.

So the others have no gradient and no optimizer state. Every rank holds these, also under expert
parallelism, and the frozen stacks' own copies of them are never used.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

SELECTED = "selected"  # its name in the module that has the stacks


class SelectedExperts(nn.Module):
    numbers: Tensor  # [S] among the layer's E experts
    places: Tensor  # [E + 1] each expert's among these, or S

    def __init__(self, stacks: Mapping[str, Tensor], numbers: list[int], transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.among, count = transposed, numbers, len(numbers)
        for name, stack in stacks.items():
            self.register_parameter(name, nn.Parameter(stack.new_empty(count, *stack.shape[1:])))
        places = torch.full((len(stack) + 1,), count)
        places[numbers] = torch.arange(count)
        self.register_buffer("numbers", torch.tensor(numbers))
        self.register_buffer("places", places, persistent=False)

    def forward(
        self, hidden: Tensor, indices: Tensor, weights: Tensor, *, run: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Their part of the output, and the indices with their slots emptied."""
        experts = len(self.places) - 1
        own = self.places[indices.clamp_max(experts)]
        output = run(dict(self.named_parameters()), None, hidden, own, weights, None)
        return output, indices.where(own == len(self.numbers), experts)


def is_selected(name: str) -> bool:
    """Whether a tensor, by its full name, is one of theirs."""
    return f".{SELECTED}." in name


def selected_names(stack: str) -> tuple[str, str]:
    """Of the trained rows of a stack, and of their numbers."""
    path, _, own = stack.rpartition(".")
    return f"{path}.{SELECTED}.{own}", f"{path}.{SELECTED}.numbers"
