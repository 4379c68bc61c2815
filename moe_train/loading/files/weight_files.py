"""A transformers model's tensors, under the names that its files give them."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.checkpoint.tensor_files import ALL
from moe_train.errors import UserError
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.files.stored import Packed, Stored, StoredTensors
from moe_train.loading.quantized.compressed import find_compressed
from moe_train.loading.quantized.fp8 import find_fp8
from moe_train.loading.quantized.mxfp4 import find_mxfp4

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
# By `quant_method`. Each raises a ValueError for files that do not fit it.
_FORMATS = {
    "fp8": find_fp8,
    "mxfp8": find_fp8,
    "mxfp4": find_mxfp4,
    "compressed-tensors": find_compressed,
}
READABLE_FORMATS = f"a copy in bf16 or one of {', '.join(_FORMATS)}"
_OF_THE_KV_CACHE = (".k_scale", ".v_scale", ".kv_scale")
_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class WeightFiles:
    """No file is fetched or opened before `stored` is read."""

    method: str | None = None  # the `quant_method` that the files have, if any

    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    @cached_property
    def stored(self) -> dict[str, Stored]:
        return self._headers

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        """`rows` is a run of its first dimension."""
        return self._headers.read(key, rows)

    def reads_in_runs(self, key: str) -> bool:
        """Whether a run of its rows costs less than all of them."""
        return True

    @cached_property
    def _headers(self) -> StoredTensors:
        index = self._files.find(f"{WEIGHTS}.index.json")
        listed = read_json(index).get("weight_map") if index else {"": WEIGHTS}
        if not isinstance(listed, dict) or not all(
            isinstance(n, str) and Path(n).name == n for n in listed.values()
        ):
            raise UserError(f"{index} must have a weight_map from tensors to files beside it")
        stored = StoredTensors()
        for name in sorted(set(listed.values())):
            if (path := self._files.find(name)) is None:
                raise UserError(
                    f"{self._files.name} has no {name}. Pickled weights, such as "
                    "pytorch_model.bin, are never opened: save them as safetensors"
                )
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        header = file.get_slice(key)
                        stored[key] = Stored(path, header.get_shape(), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is damaged ({error}); fetch it again") from error
        return stored


class _Dequantized(WeightFiles):
    """Quantised files, as if they had been saved in `dtype`."""

    method: str

    def __init__(self, files: ModelFiles, settings: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__(files)
        self._settings, self._dtype, self.method = settings, dtype, settings["quant_method"]

    @cached_property
    def stored(self) -> dict[str, Stored]:
        replaced = {key for packed in self._packed.values() for key in packed.keys}
        replaced |= {key for key in self._headers if key.endswith(_OF_THE_KV_CACHE)}
        return {key: header for key, header in self._headers.items() if key not in replaced} | {
            name: Stored(self._headers[keys[0]].path, shape, _DTYPES[self._dtype])
            for name, (shape, keys, *_) in self._packed.items()
        }

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        if key not in self._packed:
            return super().read(key, rows)
        try:
            return self._packed[key].read(rows).to(self._dtype).contiguous()
        except (ValueError, RuntimeError) as error:
            raise self._unreadable(f"{key}: {error}") from error

    def reads_in_runs(self, key: str) -> bool:
        return key not in self._packed or self._packed[key].in_runs

    @cached_property
    def _packed(self) -> dict[str, Packed]:
        headers = self._headers
        try:
            packed = _FORMATS[self.method](headers, self._settings)
        except UserError:
            raise
        except (ValueError, TypeError) as error:
            raise self._unreadable(str(error)) from error
        name, dtype = self._files.name, _DTYPES[self._dtype]
        logger.info("%s: dequantising %d %s tensors to %s", name, len(packed), self.method, dtype)
        return packed

    def _unreadable(self, cause: str) -> UserError:
        return UserError(
            f"{self._files.name} cannot be read as {self.method}: {' '.join(cause.split())}"
        )


def open_weights(files: ModelFiles, config: PreTrainedConfig) -> WeightFiles:
    """Also changes a quantised model's `config` into that of the dequantised one."""
    parts = [config, config.get_text_config(decoder=True)]  # where transformers looks
    found = [vars(part).pop("quantization_config", None) for part in parts]
    if not (settings := found[0] or found[1]):
        return WeightFiles(files)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _FORMATS:
        raise UserError(
            f"{files.name} is quantised with {method or 'no quant_method'}, "
            f"which cannot be read; give {READABLE_FORMATS}"
        )
    config.dtype = next((part.dtype for part in parts if part.dtype in _DTYPES), torch.bfloat16)
    return _Dequantized(files, settings, config.dtype)
