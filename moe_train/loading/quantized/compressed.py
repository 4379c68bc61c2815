"""The formats of the compressed-tensors library, such as Kimi's INT4.

The library itself is imported only for its presets, and to decode what no `Format` describes.
"""

import math
import re
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, PositiveInt
from torch import Tensor

from moe_train.checkpoint.tensor_files import StoredTensor
from moe_train.extras import import_extra
from moe_train.loading.quantized.method import (
    Headers,
    QuantMethod,
    kind_of_scales,
    required,
    uncovered,
)
from moe_train.loading.quantized.packed import WORD_BITS, Foreign, Packed
from moe_train_kernels.formats import Format

_IN_WORDS = "pack-quantized"
_NVFP4 = "nvfp4-pack-quantized"
_PLAIN_CODES = {("int", 8): "int8", ("int", 4): "int8", ("float", 8): "e4m3"}
# The library's formats, each with the kind of code that it has for a type and a number of bits.
_CODES = {
    _IN_WORDS: {("int", 4): "int4", ("int", 8): "uint8"},
    "int-quantized": _PLAIN_CODES,
    "float-quantized": _PLAIN_CODES,
    "naive-quantized": _PLAIN_CODES,
    _NVFP4: {("float", 4): "e2m1"},
    "mxfp4-pack-quantized": {("float", 4): "e2m1"},
    "mxfp8-quantized": {("float", 8): "e4m3"},
}
_STORED_AS = {"int4": "I32", "uint8": "I32", "int8": "I8", "e4m3": "F8_E4M3", "e2m1": "U8"}
_PARAMETERS = [  # that a quantised module may have beside its codes
    f"{tensor}_{part}"
    for tensor in ("weight", "input", "output")
    for part in ("scale", "global_scale", "zero_point", "shape")
]


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | str | None = None

    @property
    def group(self) -> int:
        """The columns that share a scale, or 0 for a whole row."""
        if isinstance(self.block_structure, tuple):
            return self.block_structure[1]
        return max(0, self.group_size or 0)

    def rows_per_scale(self, height: int) -> int:
        if isinstance(self.block_structure, tuple):
            return self.block_structure[0]
        return height if self.strategy in ("tensor", None) and not self.group_size else 1


class _Scheme(BaseModel):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Settings(BaseModel):
    """What decoding needs of a `quantization_config`."""

    config_groups: dict[str, _Scheme]
    format: str = "fakequant"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class CompressedTensors(QuantMethod):
    def __init__(self, settings: dict[str, Any], precision: str) -> None:
        super().__init__(settings, precision)
        self._as_written = settings
        if _names_presets(settings):
            settings = settings | self._library_config.model_dump(include={"config_groups"})
        self._settings = _Settings.model_validate(settings)
        if (sparse := (self._settings.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"the format {sparse} is not supported")
        if self._settings.transform_config:
            raise ValueError("a transform_config is not supported: it changes the forward pass")
        groups = self._settings.config_groups
        self._weights = {name: each.weights for name, each in groups.items() if each.weights}
        targets = [(target, name) for name in self._weights for target in groups[name].targets]
        self._by_name = dict(reversed(targets))
        self._by_pattern = sorted(pair for pair in targets if pair[0].startswith("re:"))
        self._by_class = sorted({name for target, name in targets if target.isidentifier()})

    def find(self, headers: Headers) -> dict[str, Packed | Foreign]:
        keys = (key for key in headers if key.endswith((".weight_scale", ".weight_packed")))
        modules = dict.fromkeys(key.rpartition(".")[0] for key in keys)
        return {f"{module}.weight": self._weight(headers, module) for module in modules}

    def stated_format(self, module: str, is_expert: bool) -> Format | None:
        is_ignored = any(_matches(module, target) for target in self._settings.ignore or ())
        if is_ignored or (group := self._group_of(module)) is None:
            return None
        storage = self._storage_of(group)
        scales = "e8m0" if storage.startswith("mx") else self.precision
        return self._format(group, "e4m3" if storage == _NVFP4 else scales)

    def _group_of(self, module: str) -> str | None:
        """Return a module's config group: by its name, by a pattern, or else by its class.

        Files do not tell a module's class, so only one group may go by those.
        """
        if module in self._by_name:
            return self._by_name[module]
        for pattern, group in self._by_pattern:
            if _matches(module, pattern):
                return group
        return self._by_class[0] if len(self._by_class) == 1 else None

    def _storage_of(self, group: str) -> str:
        """Return the library's name for the format of a config group."""
        storage = self._settings.config_groups[group].format or self._settings.format
        if storage not in _CODES:
            raise ValueError(f"the format {storage} is not supported, only {', '.join(_CODES)}")
        return storage

    def _format(self, group: str, scales: str) -> Format | None:
        """Return the format of a config group's weights, if there is one that describes them."""
        weights = self._weights[group]
        storage = self._storage_of(group)
        codes = _CODES[storage].get((weights.type.lower(), weights.num_bits))
        if codes is None or isinstance(weights.block_structure, str):
            return None
        if codes in ("e4m3", "e2m1") and not weights.symmetric:  # its zero points are floats
            return None
        if codes == "e2m1" and scales not in ("e4m3", "e8m0"):  # the library rounds such scales
            return None
        # The library multiplies in the scales' dtype, and in bf16 where they have 8 bits.
        rounding = {"fp32": self.precision, "e4m3": "bf16", "e8m0": "fp32"}.get(scales, scales)
        return Format(
            codes,
            scales,
            weights.group,
            has_zeros=not weights.symmetric,
            has_global_scale=storage == _NVFP4,
            rounding=rounding,
        )

    def _weight(self, headers: Headers, module: str) -> Packed | Foreign:
        if (group := self._group_of(module)) is None:
            raise ValueError(f"config_groups does not say how {module} is quantised")
        if f"{module}.weight_g_idx" in headers:
            raise ValueError(f"{module} has its columns reordered (g_idx), which is not supported")
        weights = self._weights[group]
        storage = self._storage_of(group)
        codes = required(headers, f"{module}.weight{'_packed' if 'pack' in storage else ''}")
        scales = required(headers, f"{module}.weight_scale")
        if len(codes.shape) < 2:
            raise ValueError(f"{codes.key} has scales, but is no matrix")
        size = [*codes.shape[:-1], _width(headers, module, storage, weights)]
        extras = [key for part in _PARAMETERS if (key := f"{module}.{part}") in headers]
        format = self._format(group, kind_of_scales(scales))
        has_padding = storage == _IN_WORDS and size[-1] * weights.num_bits % WORD_BITS
        if format is None or has_padding or codes.dtype != _STORED_AS[format.codes]:
            keys = [codes.key, *extras]
            return Foreign(size, keys, partial(self._decode, group, [headers[key] for key in keys]))
        packed = Packed(
            format,
            size,
            codes,
            scales,
            required(headers, f"{module}.weight_zero_point") if format.has_zeros else None,
            required(headers, f"{module}.weight_global_scale") if format.has_global_scale else None,
            weights.rows_per_scale(size[-2]),
            has_spare_bits=weights.num_bits * format.per_byte < 8,
            extras=extras,
        )
        _check_shapes(packed, weights.num_bits)
        return packed

    @cached_property
    def _library_config(self) -> Any:
        library = import_extra("compressed_tensors", "compressed")
        return library.QuantizationConfig.model_validate(self._as_written)

    def _decode(self, group: str, parts: list[StoredTensor]) -> Tensor:
        library = import_extra("compressed_tensors", "compressed")
        compressor = library.BaseCompressor.get_value_from_registry(self._storage_of(group))
        scheme = self._library_config.config_groups[group]
        needed = compressor.compression_param_names(scheme)
        by_name = {part.key.rpartition(".")[2]: part for part in parts}
        if missing := [
            name for name in needed if name.startswith("weight") and name not in by_name
        ]:
            raise ValueError(f"its {missing[0]} is missing")
        tensors = {name: part.read() for name, part in by_name.items() if name in needed}
        weight: Tensor = compressor.decompress(tensors, scheme)["weight"]
        return weight


def _names_presets(settings: dict[str, Any]) -> bool:
    """Return whether a group is only the name of one of the library's schemes, with its targets."""
    groups = settings.get("config_groups")
    return isinstance(groups, dict) and any(isinstance(group, list) for group in groups.values())


def _matches(module: str, target: str) -> bool:
    is_pattern = target.startswith("re:")
    return bool(re.match(target.removeprefix("re:"), module)) if is_pattern else module == target


def _width(headers: Headers, module: str, storage: str, weights: _Weights) -> int:
    """Return the weights in a row, from the headers where those tell: there may be 70,000."""
    if "pack" not in storage:
        return headers[f"{module}.weight"].shape[-1]
    if storage != _IN_WORDS:
        return 2 * headers[f"{module}.weight_packed"].shape[-1]
    scales = headers[f"{module}.weight_scale"]
    if scales.shape and weights.group and not weights.block_structure:
        return scales.shape[-1] * weights.group
    return int(required(headers, f"{module}.weight_shape").read().flatten()[-1])


def _check_shapes(packed: Packed, bits: int) -> None:
    """Refuse parts that do not fit together."""
    *stack, rows, groups = packed.grid
    scales = packed.scales
    is_single = scales.numel == 1 == rows * groups
    has_all_codes = packed.codes.nbytes * packed.format.per_byte == math.prod(packed.size)
    if not (has_all_codes and (scales.shape == packed.grid or is_single)):
        raise uncovered(packed.codes, packed.codes.shape, scales)
    if zeros := packed.zeros:
        words = [*stack, math.ceil(rows * bits / WORD_BITS), groups]
        if (zeros.dtype, zeros.shape) not in (("I32", words), ("I8", scales.shape)):
            raise ValueError(f"{zeros.key} is {zeros.shape} in {zeros.dtype}, unlike its scales")
    if (single := packed.global_scale) and not (
        single.dtype == "F32" and single.numel in (1, math.prod(stack))
    ):
        raise ValueError(f"{single.key} must be one number in F32 for each matrix")
