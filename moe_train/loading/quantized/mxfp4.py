"""MXFP4 as gpt-oss publishes it: a layer's experts in one tensor of codes and one of scales."""

from functools import partial
from typing import Any

from torch import Tensor

from moe_train.loading.files.stored import Packed, StoredTensors


def find_mxfp4(stored: StoredTensors, settings: dict[str, Any]) -> dict[str, Packed]:
    packed = {}
    for name in (key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")):
        codes, scales = keys = [f"{name}_blocks", f"{name}_scales"]
        if scales not in stored:
            raise ValueError(f"{scales} is missing")
        shape = stored[codes].shape
        if len(shape) != 4 or shape[:-1] != stored[scales].shape:
            raise ValueError(
                f"{codes} is {shape}, which scales of {stored[scales].shape} do not cover"
            )
        experts, outputs, blocks, block_bytes = shape
        shape = [experts, 2 * blocks * block_bytes, outputs]
        packed[name] = Packed(shape, keys, partial(_read, stored, keys))
    return packed


def _read(stored: StoredTensors, keys: list[str], experts: slice) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # In bf16, which holds every value exactly.
    stack: Tensor = convert_moe_packed_tensors(*(stored.read(key, experts) for key in keys))
    return stack
