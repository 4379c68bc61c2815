"""A tensor in a safetensors file, and a weight that is packed into several of them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from torch import Tensor

ALL = slice(None)


class Stored(NamedTuple):
    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it


class Packed(NamedTuple):
    shape: list[int]  # once it is dequantised
    keys: list[str]  # of the stored tensors that it replaces, with its codes first
    read: Callable[[slice], Tensor]  # dequantises that run of its first dimension
    in_runs: bool = True  # False if a run costs as much as the whole


def read_stored(stored: dict[str, Stored], key: str, rows: slice = ALL) -> Tensor:
    with safe_open(stored[key].path, "pt") as file:
        tensor: Tensor = file.get_tensor(key) if rows == ALL else file.get_slice(key)[rows]
    return tensor
