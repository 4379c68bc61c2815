"""The formats of the compressed-tensors library, such as Kimi's INT4."""

from functools import partial
from typing import Any

from torch import Tensor

from moe_train.extras import import_extra
from moe_train.loading.files.stored import Packed, StoredTensors

FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


def find_compressed(stored: StoredTensors, settings: dict[str, Any]) -> dict[str, Packed]:
    library = import_extra("compressed_tensors", "compressed")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the format {sparse} is not supported")
    if settings.get("transform_config"):
        raise ValueError("a transform_config is not supported, since it changes the forward pass")
    config = library.QuantizationConfig.model_validate(settings)
    packed = {}
    schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
    extras = library.quantization.QuantizationMetadata.all_qparam_names()
    for key in (key for key in stored if key.endswith((".weight_scale", ".weight_packed"))):
        module = key.rpartition(".")[0]
        scheme = _scheme_of(module, schemes, library)
        if (form := scheme.format or config.format) not in FORMATS:
            raise ValueError(f"the format {form} is not supported, only {', '.join(FORMATS)}")
        compressor = library.BaseCompressor.get_value_from_registry(form)
        needed = compressor.compression_param_names(scheme)
        parts = {part: f"{module}.{part}" for part in needed if part.startswith("weight")}
        if missing := [name for name in parts.values() if name not in stored]:
            raise ValueError(f"{missing[0]} is missing")
        others = [f"{module}.{part}" for part in extras if part not in parts]
        packed[f"{module}.weight"] = Packed(
            _shape(stored, parts, scheme.weights.group_size),
            [*parts.values(), *(name for name in others if name in stored)],
            partial(_read, stored, parts, compressor, scheme),
            by_rows=False,
        )
    return packed


def _scheme_of(module: str, schemes: list[Any], library: Any) -> Any:
    """Return a module's scheme: by its name, by a pattern, or else by class, which no file has."""
    targets = [(target, scheme) for scheme in schemes for target in scheme.targets]
    for target, scheme in sorted(targets, key=lambda pair: ("re:" in pair[0], pair[0])):
        if library.match_name(module, target):
            return scheme
    by_class = [scheme for scheme in schemes if any(map(str.isidentifier, scheme.targets))]
    if len(by_class) != 1:
        raise ValueError(f"config_groups does not say how {module} is quantised")
    return by_class[0]


def _shape(stored: StoredTensors, parts: dict[str, str], group: int | None) -> list[int]:
    """Return a weight's shape, from headers where they tell, as there may be 70,000 of them."""
    if "weight" in parts:
        return stored[parts["weight"]].shape
    if group and group > 0:
        *others, groups = stored[parts["weight_scale"]].shape
        return [*others, groups * group]
    return stored.read(parts["weight_shape"]).tolist()


def _read(
    stored: StoredTensors, parts: dict[str, str], compressor: Any, scheme: Any, rows: slice
) -> Tensor:
    tensors = {part: stored.read(key) for part, key in parts.items()}
    whole: Tensor = compressor.decompress(tensors, scheme)["weight"]
    return whole[rows]
