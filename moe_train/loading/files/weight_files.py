"""A transformers model's tensors, under the keys that its files give them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.checkpoint.tensor_files import (
    ALL,
    TORCH_DTYPES,
    StoredTensor,
    TensorFile,
    read_header,
)
from moe_train.errors import UserError
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.quantized import QUANT_METHODS
from moe_train.loading.quantized.method import QuantMethod
from moe_train.loading.quantized.packed import Foreign, Packed
from moe_train.mapped_files import Stamp
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.formats import Encoding

WEIGHTS = "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
READABLE_FORMATS = f"a copy in bf16 or one of {', '.join(QUANT_METHODS)}"
_OF_THE_KV_CACHE = (".k_scale", ".v_scale", ".kv_scale")
_PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}
_STORED_DTYPES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}


class Header(NamedTuple):
    """What unquantised files would say of one tensor."""

    path: Path
    shape: list[int]
    dtype: str  # as safetensors names it

    @property
    def nbytes(self) -> int:
        """Its size, or for a dtype that torch lacks, a byte for each element."""
        return math.prod(self.shape) * TORCH_DTYPES.get(self.dtype, torch.uint8).itemsize


class WeightFiles:
    """A model's safetensors files, none of which is fetched or opened before it is needed.

    `stored`, `read` and `lazy` show quantised files as if they had been saved unquantised.
    """

    def __init__(
        self, files: ModelFiles, main_file: str | None = None, method: QuantMethod | None = None
    ) -> None:
        """`main_file` names the weights or their index, if those do not have their usual name."""
        self._files = files
        self._main_file = main_file
        self._method = method

    @property
    def method(self) -> str | None:
        """The `quant_method` that the files have, if any."""
        return self._method.name if self._method else None

    @cached_property
    def index(self) -> Path | None:
        """The file that lists the others, if there is one and `from_pretrained` reads it."""
        name = self._main_file or (WEIGHTS if self._files.find(WEIGHTS) else _INDEX)
        return self._files.find(name) if name.endswith(".index.json") else None

    @cached_property
    def paths(self) -> list[Path]:
        """The files that `from_pretrained` reads. An earlier save may have left others."""
        if self.index is None:
            return [self._path_of((self._main_file or WEIGHTS).removesuffix(".index.json"))]
        listed = read_json(self.index).get("weight_map")
        if not (isinstance(listed, dict) and all(map(_is_file_name, listed.values()))):
            raise UserError(f"{self.index} must have a weight_map from tensors to files beside it")
        return [self._path_of(name) for name in sorted(set(listed.values()))]

    def _path_of(self, name: str) -> Path:
        if (path := self._files.find(name)) is None:
            raise UserError(
                f"{self._files.name} has no {name}. Pickled weights, such as "
                "pytorch_model.bin, are never opened: save them as safetensors"
            )
        return path

    @cached_property
    def headers(self) -> dict[str, StoredTensor]:
        """The tensors that the files really have."""
        return {key: each for path in self.paths for key, each in read_header(path).items()}

    @cached_property
    def files(self) -> list[TensorFile]:
        """Each of `paths`, as it was when its header was read."""
        found = {tensor.path: tensor.file for tensor in self.headers.values()}
        return [found.get(path) or TensorFile(path, Stamp.of(path)) for path in self.paths]

    @cached_property
    def packed(self) -> dict[str, Packed]:
        """The quantised weights that a `Format` describes."""
        return {key: each for key, each in self._quantized.items() if isinstance(each, Packed)}

    @cached_property
    def foreign(self) -> dict[str, Foreign]:
        """The other quantised weights."""
        return {key: each for key, each in self._quantized.items() if isinstance(each, Foreign)}

    @cached_property
    def _quantized(self) -> Mapping[str, Packed | Foreign]:
        if self._method is None:
            return {}
        with _reading(self._files, self._method.name):
            return self._method.find(self.headers)

    @cached_property
    def stored(self) -> dict[str, Header]:
        replaced = {key for weight in self._quantized.values() for key in weight.keys}
        if self._method:
            replaced |= {key for key in self.headers if key.endswith(_OF_THE_KV_CACHE)}
        stored = {
            key: Header(tensor.path, tensor.shape, tensor.dtype)
            for key, tensor in self.headers.items()
            if key not in replaced
        }
        for key, weight in self._quantized.items():
            path = self.headers[weight.keys[0]].path
            stored[key] = Header(path, weight.shape, _STORED_DTYPES[self._precision])
        return stored

    @property
    def _precision(self) -> str:
        assert self._method is not None
        return self._method.precision

    def read(self, key: str, rows: slice = ALL) -> Tensor:
        """Return a tensor, or a run of its first dimension."""
        if key in self.packed:
            return self.packed[key].decode(DTYPES[self._precision], rows)
        if key in self.foreign:
            with _reading(self._files, str(self.method), f"{key}: "):
                return self.foreign[key].decode()[rows].to(DTYPES[self._precision]).contiguous()
        return self.headers[key].read(rows)

    def lazy(self, key: str) -> LazyTensor:
        return LazyTensor(tuple(self.stored[key].shape), partial(self.read, key))

    def is_quantized(self, key: str) -> bool:
        return key in self._quantized

    def reads_by_rows(self, key: str) -> bool:
        """Return whether a few of a tensor's rows cost less to read than all of them."""
        return key not in self.foreign

    def stated_encoding(self, key: str, shape: torch.Size, is_expert: bool) -> Encoding | None:
        """Return the encoding that config.json suggests for a matrix within a block."""
        if (method := self._method) is None:
            return None
        with _reading(self._files, method.name):
            format = method.stated_format(key.removesuffix(".weight"), is_expert)
            width = shape[-2] if method.is_flipped else shape[-1]
            return Encoding(format, width, method.is_flipped) if format else None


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
    config.dtype = next((part.dtype for part in parts if part.dtype in _PRECISIONS), torch.bfloat16)
    with _reading(files, method):
        reader = QUANT_METHODS[method](settings, _PRECISIONS[config.dtype])
    return WeightFiles(files, main_file, reader)


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name


@contextmanager
def _reading(files: ModelFiles, method: str, subject: str = "") -> Iterator[None]:
    """Tell the user of whatever a format's reader, or its library, finds wrong."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, TypeError, RuntimeError, re.error) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{files.name} cannot be read as {method}: {subject}{cause}") from error
