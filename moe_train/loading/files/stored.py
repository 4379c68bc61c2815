"""A tensor in a safetensors file, and a weight that is packed into several of them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moe_train.checkpoint.tensor_files import ALL, TensorFiles


class Header(NamedTuple):
    """What a safetensors file says of one tensor."""

    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it


class Packed(NamedTuple):
    """A quantised weight, which its format has found among the stored tensors."""

    shape: list[int]  # once it is dequantised
    keys: list[str]  # of the stored tensors that it replaces, with its codes first
    read: Callable[[slice], Tensor]  # dequantises those rows
    by_rows: bool = True  # False if a few rows cost as much as the whole


class StoredTensors(dict[str, Header]):
    """Holds the tensors of a model's files by their keys, and reads them."""

    def __init__(self) -> None:
        super().__init__()
        self._files = TensorFiles()

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        return self._files.read(self[key].path, key, rows)

    def map(self, key: str) -> Tensor:
        return self._files.map(self[key].path, key)
