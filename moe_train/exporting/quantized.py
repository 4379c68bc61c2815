"""Writes a fine-tune's weights into a copy of the quantised files that it started from."""

import logging
import math
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moe_train.checkpoint.tensor_files import ALL
from moe_train.errors import TrainingError, UserError
from moe_train.exporting.edited_files import EditedFiles
from moe_train.exporting.rounding import LEAST_KEPT, Survival, reopen_pretrained, survival_in
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.quantized.packed import Packed
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.tensor_rows import are_equal, is_finite, map_rows, read_rows, row_slices
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.mtp.heads import is_of_heads
from moe_train.records import LazyTensor
from moe_train_kernels.encoder import encode_again
from moe_train_kernels.formats import Encoded

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 30
_MOST_NOISE = 1.0  # as a share of the training's change


class _Progress:
    """Tells at times how far the encoding is, and how it fares, since a refusal comes only last."""

    def __init__(self, weights: Iterable[Packed]) -> None:
        self._total = sum(math.prod(packed.size) for packed in weights)
        self._done = 0
        self._reported_at = time.monotonic()

    def advance(self, trained: Tensor, old: Encoded, new: Encoded) -> None:
        self._done += trained.numel()
        if time.monotonic() - self._reported_at < _REPORT_SECONDS:
            return
        latest = survival_in([(old.decode(torch.float32), trained, new.decode(torch.float32))])
        logger.info(
            "encoding the weights: %.0f%%. Of the change to the latest matrix, %.0f%% survives",
            100 * self._done / self._total,
            100 * latest.kept,
        )
        self._reported_at = time.monotonic()


def quantized_base(source: ModelSource) -> TransformersSource:
    """Open the quantised model whose files an export is to be a copy of."""
    if architecture_of(source.config).is_ours:
        raise _refusal("this model was trained from scratch or upcycled")
    base = source.files
    if isinstance(source, RunSource):
        try:
            kept = source.original and source.original.model
            base = kept or reopen_pretrained(source, source.settings.model).files
        except UserError as error:
            raise _refusal(f"those cannot be opened ({error})") from error
    assert base is not None
    if not base.weights.method:
        raise _refusal(f"{base.name} is not quantised")
    base.check()
    return base


def _refusal(cause: str) -> UserError:
    return UserError(
        f"--dtype quantized writes into a copy of the pretrained model's quantised files, but "
        f"{cause}; choose another --dtype"
    )


def write_quantized(source: ModelSource, base: TransformersSource, folder: Path) -> None:
    """Write the source's merged weights under the base's keys, in its formats and its files."""
    weights = base.weights
    conversions = Conversions(source.skeleton(), weights.stored)
    files = EditedFiles(weights, folder, _grown_shapes(conversions, base))
    progress = _Progress(weights.packed.values())
    for key, tensor in conversions.take_apart(Merged(source).decoded):
        packed = weights.packed.get(key)
        if packed and not packed.has_spare_bits:
            encoded = _encoded_again(key, packed, tensor, progress)
            for part, stored in packed.as_stored(encoded).items():
                files.write(part, stored)
        elif not weights.is_quantized(key):
            dtype = weights.headers[key].torch_dtype
            files.write(key, map_rows(partial(_cast, key, dtype), tensor))
        elif not are_equal(tensor, weights.read(key)):
            raise _refusal(f"{key} has changed, and its format can only be read")
    files.copy_the_rest()


def _grown_shapes(conversions: Conversions, base: TransformersSource) -> dict[str, list[int]]:
    """Return the shapes of the stored tensors that new tokens have added rows to, by key."""
    shapes: dict[str, list[int]] = {}
    for name, tensor in conversions.model.state_dict().items():
        if not (keys := conversions.keys_of(name)):
            raise _refusal(f"those have no place for {name}")
        if not is_of_heads(name) and tuple(tensor.shape) != base.conversions.shape_of(name):
            if any(map(base.weights.is_quantized, keys)):
                raise _refusal(f"{name} is quantised there, and has since got more rows")
            keys += [key for key, copied in conversions.copies.items() if copied == name]
            shapes |= {key: list(tensor.shape) for key in keys}
    return shapes


def _cast(key: str, dtype: torch.dtype, exact: Tensor) -> Tensor:
    tensor = exact.to(dtype)
    if not is_finite(tensor):
        raise TrainingError(f"{key} is not finite in {dtype}, so nothing was exported")
    return tensor


def _encoded_again(
    key: str, packed: Packed, tensor: Tensor | LazyTensor, progress: _Progress
) -> Encoded:
    """Return a quantised weight with other values, which are read a few experts at a time."""
    encoded = packed.read()
    has_own_scales = packed.scales.numel == encoded.scales.numel()  # a stack may share a single one
    for experts in row_slices(tensor.shape) if len(packed.size) > 2 else [ALL]:
        weights = _cast(key, torch.float32, read_rows(tensor, experts))
        rows = weights.mT if packed.is_flipped else weights
        old = packed.read(experts)
        new = encode_again(rows, old, may_rescale=has_own_scales)
        encoded.codes[experts] = new.codes
        if has_own_scales:
            encoded.scales[experts] = new.scales
            if encoded.zeros is not None and new.zeros is not None:
                encoded.zeros[experts] = new.zeros
        progress.advance(rows, old, new)
    return encoded


def require_survival(survival: Survival | None) -> None:
    """Refuse an export that has lost too much of a fine-tune, or buried it in noise."""
    if survival is None:
        fault = "may lose the training's change, and the run's first weights cannot be read"
    elif survival.kept < LEAST_KEPT:
        fault = f"keep only {survival.kept:.1%} of the training's change, under {LEAST_KEPT:.0%}"
    elif survival.noise > _MOST_NOISE:
        fault = f"add noise of {survival.noise:.1f} times the size of the training's change"
    else:
        return
    raise UserError(
        f"the quantised weights {fault}, so nothing was exported. --format adapter loses nothing, "
        "and goes on the published checkpoint. Without --dtype, a merged model is in 16 or 32 "
        "bits. To export this one all the same, add --allow-loss"
    )
