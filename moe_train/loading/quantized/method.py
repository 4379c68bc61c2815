"""What the reader of one `quant_method` provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from moe_train.checkpoint.tensor_files import StoredTensor
from moe_train.loading.quantized.packed import Foreign, Packed
from moe_train_kernels.formats import Format

Headers = Mapping[str, StoredTensor]  # all that a model's files have, by key

_SCALE_KINDS = {
    "F32": "fp32",
    "BF16": "bf16",
    "F16": "fp16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}


class QuantMethod(ABC):
    """Finds the quantised weights in a model's files. It raises a ValueError for any misfit."""

    is_flipped = False  # its rows of codes are the columns of the unquantised tensors

    def __init__(self, settings: dict[str, Any], precision: str) -> None:
        """Take the `quantization_config`, and the dtype that the config gives the weights."""
        self.name: str = settings["quant_method"]
        self.precision = precision

    @abstractmethod
    def find(self, headers: Headers) -> Mapping[str, Packed | Foreign]:
        """Return each quantised weight, by the key that it would have unquantised."""

    @abstractmethod
    def stated_format(self, module: str, is_expert: bool) -> Format | None:
        """Return the format that the settings alone suggest for a matrix within a block.

        Args:
            module: the matrix's key in the files, without `.weight`.
            is_expert: whether it is a routed expert's.
        """


def required(headers: Headers, key: str) -> StoredTensor:
    if key not in headers:
        raise ValueError(f"{key} is missing")
    return headers[key]


def kind_of_scales(scales: StoredTensor) -> str:
    """Return the name that a `Format` has for the dtype of stored scales."""
    if scales.dtype not in _SCALE_KINDS:
        raise ValueError(f"{scales.key} is in {scales.dtype}, which no scales are")
    return _SCALE_KINDS[scales.dtype]


def uncovered(codes: StoredTensor, shape: list[int], scales: StoredTensor) -> ValueError:
    """Return the error for scales that do not fit a weight of that shape."""
    return ValueError(f"{codes.key} is {shape}, which scales of {scales.shape} do not cover")
