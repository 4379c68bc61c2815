"""A transformers model's tensors, under the names that its files give them."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.checkpoint.tensor_files import ALL
from moe_train.errors import UserError
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.files.stored import Header, Packed, StoredTensors
from moe_train.loading.quantized import QUANT_METHODS
from moe_train.records import LazyTensor

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
READABLE_FORMATS = f"a copy in bf16 or one of {', '.join(QUANT_METHODS)}"
_OF_THE_KV_CACHE = (".k_scale", ".v_scale", ".kv_scale")
_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class WeightFiles:
    """A model's safetensors files, none of which is fetched or opened before it is needed."""

    method: str | None = None  # the `quant_method` that the files have, if any

    def __init__(self, files: ModelFiles, main_file: str | None = None) -> None:
        """`main_file` names the weights or their index, if those do not have their usual name."""
        self._files = files
        self._main_file = main_file

    @cached_property
    def stored(self) -> dict[str, Header]:
        return self._headers

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        """Return a stored tensor, or some of its rows."""
        return self._headers.read(key, rows)

    def lazy(self, key: str) -> LazyTensor:
        shape = tuple(self.stored[key].shape)
        return LazyTensor(shape, partial(self.read, key), partial(self._headers.map, key))

    def reads_by_rows(self, key: str) -> bool:
        """Return whether a few of a tensor's rows cost less to read than all of them."""
        return True

    @cached_property
    def _headers(self) -> StoredTensors:
        stored = StoredTensors()
        for name in self._file_names():
            if (path := self._files.find(name)) is None:
                raise UserError(
                    f"{self._files.name} has no {name}. Pickled weights, such as "
                    "pytorch_model.bin, are never opened: save them as safetensors"
                )
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        header = file.get_slice(key)
                        stored[key] = Header(path, header.get_shape(), header.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is damaged ({error}); fetch it again") from error
        return stored

    def _file_names(self) -> list[str]:
        """Return the files that `from_pretrained` reads. An earlier save may have left others."""
        main_file = self._main_file or (WEIGHTS if self._files.find(WEIGHTS) else _INDEX)
        if not main_file.endswith(".index.json"):
            return [main_file]
        if (index := self._files.find(main_file)) is None:
            return [main_file.removesuffix(".index.json")]  # which is then reported as missing
        listed = read_json(index).get("weight_map")
        if not (isinstance(listed, dict) and all(map(_is_file_name, listed.values()))):
            raise UserError(f"{index} must have a weight_map from tensors to files beside it")
        return sorted(set(listed.values()))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


class _Dequantized(WeightFiles):
    """Quantised files, as if they had been saved in `dtype`."""

    method: str

    def __init__(
        self, files: ModelFiles, main_file: str | None, settings: dict[str, Any], dtype: torch.dtype
    ) -> None:
        super().__init__(files, main_file)
        self._settings = settings
        self._dtype = dtype
        self.method = settings["quant_method"]

    @cached_property
    def stored(self) -> dict[str, Header]:
        replaced = {key for packed in self._packed.values() for key in packed.keys}
        replaced |= {key for key in self._headers if key.endswith(_OF_THE_KV_CACHE)}
        stored = {key: header for key, header in self._headers.items() if key not in replaced}
        for key, packed in self._packed.items():
            path = self._headers[packed.keys[0]].path
            stored[key] = Header(path, packed.shape, _DTYPES[self._dtype])
        return stored

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        if key not in self._packed:
            return super().read(key, rows)
        try:
            return self._packed[key].read(rows).to(self._dtype).contiguous()
        except (ValueError, RuntimeError) as error:
            raise self._unreadable(f"{key}: {error}") from error

    def lazy(self, key: str) -> LazyTensor:
        tensor = super().lazy(key)
        return tensor._replace(map=None) if key in self._packed else tensor

    def reads_by_rows(self, key: str) -> bool:
        return key not in self._packed or self._packed[key].by_rows

    @cached_property
    def _packed(self) -> dict[str, Packed]:
        headers = self._headers
        try:
            packed = QUANT_METHODS[self.method](headers, self._settings)
        except UserError:
            raise
        except (ValueError, TypeError) as error:
            raise self._unreadable(str(error)) from error
        name = self._files.name
        dtype = _DTYPES[self._dtype]
        logger.info("%s: dequantising %d %s tensors to %s", name, len(packed), self.method, dtype)
        return packed

    def _unreadable(self, cause: str) -> UserError:
        return UserError(
            f"{self._files.name} cannot be read as {self.method}: {' '.join(cause.split())}"
        )


def open_weights(files: ModelFiles, config: PreTrainedConfig) -> WeightFiles:
    """Return a model's weights, and take out of its config what only describes their files."""
    main_file = vars(config).pop("transformers_weights", None)
    if not (main_file is None or _is_file_name(main_file)):
        raise UserError(f"transformers_weights in the config of {files.name} must be a file's name")
    parts = [config, config.get_text_config(decoder=True)]  # where transformers looks
    found = [vars(part).pop("quantization_config", None) for part in parts]
    if not (settings := found[0] or found[1]):
        return WeightFiles(files, main_file)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in QUANT_METHODS:
        raise UserError(
            f"{files.name} is quantised with {method or 'no quant_method'}, "
            f"which cannot be read; give {READABLE_FORMATS}"
        )
    config.dtype = next((part.dtype for part in parts if part.dtype in _DTYPES), torch.bfloat16)
    return _Dequantized(files, main_file, settings, config.dtype)
