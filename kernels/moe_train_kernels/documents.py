"""The bounds of packed documents: [D + 1] in int32, where each starts in a flattened batch, and
its end. Each sequence starts with a document, and None stands for one document in each.
"""

import torch
from torch import Tensor


def check_bounds(bounds: Tensor | None, like: Tensor) -> None:
    """Refuse bounds of the wrong form. Their values are not read, which would wait for a GPU."""
    if bounds is None:
        return
    if bounds.ndim != 1 or not len(bounds) or bounds.dtype != torch.int32:
        raise ValueError(
            f"bounds must be [D + 1] in int32, not {list(bounds.shape)} {bounds.dtype}"
        )
    if bounds.device != like.device:
        raise ValueError(f"the bounds are on {bounds.device}, but the tokens on {like.device}")


def native_documents(bounds: Tensor | None, like: Tensor) -> tuple[int, int, Tensor]:
    """Return the tokens, the documents and the bounds of [R, L, ...], as the C++ takes them."""
    rows, length = like.shape[:2]
    if bounds is None:
        bounds = torch.arange(rows + 1, dtype=torch.int32) * length
    return rows * length, len(bounds) - 1, bounds.contiguous()


def positions_in_documents(bounds: Tensor, like: Tensor) -> Tensor:
    """Return [R, L]: how many tokens of its document come before each token of [R, L, ...]."""
    places = torch.arange(like.shape[:2].numel(), dtype=bounds.dtype, device=bounds.device)
    firsts = bounds[torch.searchsorted(bounds, places, right=True) - 1]
    return (places - firsts).view(like.shape[:2])


def as_one_sequence(bounds: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    """Join the sequences of each [R, L, ...] if there are bounds, as fla-core needs them."""
    return [tensor if bounds is None else tensor.flatten(0, 1)[None] for tensor in tensors]
