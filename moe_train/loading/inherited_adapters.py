"""Decides whether a new run trains its starting model's adapters further, or merges them."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.loading.source import ModelSource
from moe_train.loading.tensor_rows import read_rows
from moe_train.models.finetune.lora_targets import find_targets
from moe_train_kernels.encoder import encode
from moe_train_kernels.formats import Format

_SHAPING_KEYS = "rank", "alpha", "targets", "overrides"
_SAMPLED_WEIGHTS = 16
_SAMPLED_ROWS = 16
# Of the error that quantising gives any weights. Much less means that they lie near its levels.
_NEAR_THE_LEVELS = 0.5


def adapter_settings(source: ModelSource, lora: LoraConfig) -> dict[str, Any]:
    """Return the keys of `train.lora` that the source's adapters give, beside the user's.

    There are none if the user asks for adapters of another form, or for none.
    """
    if not source.lora.rank:
        return {}
    if any(lora.is_given(key) and _differs(source, lora, key) for key in _SHAPING_KEYS):
        return {}
    settings = source.lora.model_dump(mode="json", include={*_SHAPING_KEYS, "dropout"})
    return {key: value for key, value in settings.items() if not lora.is_given(key)}


def continues_adapters(source: ModelSource, config: Config) -> bool:
    """Return whether a new run goes on with the source's adapters. If not, they are merged.

    A quantised run must: merged, they would be smaller than its quantisation error.
    """
    if not source.lora.rank:
        return False
    key = next((key for key in _SHAPING_KEYS if _differs(source, config.train.lora, key)), None)
    if key and config.model.quantize:
        value = source.lora.model_dump(mode="json")[key]
        raise UserError(
            f"with model.quantize, a run goes on with the adapters of {source.name}, since "
            f"quantising would round them away if they were merged. Set train.lora.{key} to their "
            f"{'null' if value is None else value}, or model.quantize=null to merge them"
        )
    return key is None


def _differs(source: ModelSource, lora: LoraConfig, key: str) -> bool:
    if key != "targets":
        return bool(getattr(lora, key) != getattr(source.lora, key))
    if set(lora.targets or ()) == set(source.lora.targets or ()):
        return False
    left_out = {name: adapter.left_out for name, adapter in source.adapters.items()}
    targets = find_targets(source.outline, lora.targets)
    return left_out != {name: target.left_out for name, target in targets.items()}


def refuse_lost_tuning(source: ModelSource, formats: Mapping[str, Format]) -> None:
    """Refuse to quantise weights that are a quantised model's with a small change merged in.

    An average or a merged export of a QLoRA run has such weights. They would round back to the
    levels that they came from. Any other weights are as likely to round one way as the other.
    """
    plain = ((name, format) for name, format in formats.items() if not source.encoding(name))
    for name, format in islice(plain, _SAMPLED_WEIGHTS):
        tensor = source.stored(name)
        rows = read_rows(tensor, slice(1 if len(tensor.shape) == 3 else _SAMPLED_ROWS))
        if _is_near_the_levels(rows.flatten(0, -2), format):
            raise UserError(
                f"model.quantize would round the tuning of {source.name} away, since that was "
                f"merged into quantised weights such as {name}. Start from the LoRA run or its "
                "adapter, or set model.quantize=null"
            )


def _is_near_the_levels(rows: Tensor, format: Format) -> bool:
    """Return whether the rows are near the format's levels, but further than their dtype rounds."""

    def error(values: Tensor) -> Tensor:
        return (encode(values, format).decode(torch.float32) - values).norm()

    values = rows.float()
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    usual_error = error(values * (0.75 + noise / 2))  # of weights like these, but off the levels
    rounding = max(0.4 * torch.finfo(rows.dtype).eps, 1e-6) * values.norm()
    return bool(rounding < error(values) < _NEAR_THE_LEVELS * usual_error)
