"""Measures how much of a fine-tune survives when its weights are rounded to 16 bits.

A change of less than half a unit in a weight's last place rounds back to where it started.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moe_train.config.model import ModelConfig
from moe_train.errors import UserError, first_line
from moe_train.loading.opening import open_pretrained, open_run
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import read_whole
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.upcycling import Upcycled
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.wrappers import is_text_only
from moe_train.records import LazyTensor

logger = logging.getLogger(__name__)

# Takes a weight's name and values, and returns them in their dtype in the export.
Round = Callable[[str, Tensor], Tensor]


class Rounded(SourceView):
    """A source with everything merged, and its weights rounded as an export has them."""

    def __init__(self, source: ModelSource, rounded: Round) -> None:
        super().__init__(Merged(source))
        self._rounded = rounded
        self._parameters = dict(self.outline.named_parameters())

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name in self._parameters:
            return self._rounded(name, self.base.read(name))
        return self.base.tensor(name)


class Survival(NamedTuple):
    """What is left of a change to the weights. Both are shares of that change's length."""

    kept: float  # the length of the exported change along the training's
    error: float  # the length of their difference


class Survivals(NamedTuple):
    """Each is None for a model that has no such change, or whose start cannot be read."""

    lora: Survival | None
    least_kept: float | None  # of the adapters' change, and of the change since each earlier start


def is_fine_tune(source: ModelSource) -> bool:
    """Return whether the source holds a change to another model's weights."""
    return source.settings.is_fine_tune if isinstance(source, RunSource) else bool(source.adapters)


def exactly_kept(source: ModelSource) -> float | None:
    """Return `Exported.kept` for an export in fp32."""
    return 1.0 if is_fine_tune(source) else None


def survivals(source: ModelSource, rounded: Round) -> Survivals:
    """Measure a fine-tune's change in the weights that `rounded` makes of its own."""
    if not is_fine_tune(source):
        return Survivals(None, None)
    lora = _survival(source, source.read, rounded) if source.adapters else None
    measured = [lora] if lora else []
    try:
        for start in _starts(source):
            start.check()
            measured.append(_survival(source, partial(_weight_at_start, source, start), rounded))
    except UserError as error:
        if not _has_only_new_adapters(source):
            logger.info("cannot read the weights that the run started from: %s", first_line(error))
            return Survivals(lora, None)
    return Survivals(lora, min(survival.kept for survival in measured))


def reopen_pretrained(run: RunSource, settings: ModelConfig) -> ModelSource:
    """Open a `model.pretrained` in the dtypes of its files, and in the class that a run has."""
    pretrained = open_pretrained(settings.model_copy(update={"dtype": None}))
    if is_text_only(pretrained.config) and not is_text_only(run.config):
        return TransformersSource(pretrained.name, pretrained.revision, run.trusted, wrapped=False)
    return pretrained


def _has_only_new_adapters(source: ModelSource) -> bool:
    """Return whether a run's settings show no change but that of its adapters."""
    if not (isinstance(source, RunSource) and source.adapters):
        return False
    return not (source.settings.train.unfreeze or source.settings.run.init_from)


def _starts(source: ModelSource) -> Iterator[ModelSource]:
    """Yield the model that a fine-tune started from, that one's, and so on back to the first."""
    if not isinstance(source, RunSource):
        assert source.files is not None
        yield source.files
        return
    settings = source.settings
    seen: set[Path] = set()
    while settings.run.init_from:
        parent = open_run(settings.run.init_from)
        if parent.checkpoint.folder in seen:
            raise UserError(f"{settings.run.init_from} has been replaced by a later run")
        seen.add(parent.checkpoint.folder)
        yield parent
        settings = parent.settings
    if not settings.model.pretrained:
        return
    pretrained = reopen_pretrained(source, settings.model)
    if architecture_of(source.config).is_ours:
        yield Upcycled(Merged(pretrained), settings)
    elif pretrained.adapters or not _has_only_new_adapters(source):
        yield pretrained


def _weight_at_start(source: ModelSource, start: ModelSource, name: str) -> Tensor | None:
    """Return a weight as it was at some start, or None if training added it.

    If the source quantised it, it is quantised too, since that is no part of the training's change.
    """
    tensor = Merged(start).tensor(name) if _has_weight(start, name) else None
    if tensor is None:
        return None
    weight = read_whole(tensor).float()
    if not (isinstance(source, RunSource) and source.quantize):
        return weight
    if name not in start.adapters:
        return source.rounded(name, weight)
    frozen = start.read(name)  # the source has gone on with the adapter, beside this
    return weight - frozen + source.rounded(name, frozen)


def _has_weight(source: ModelSource, name: str) -> bool:
    try:
        source.outline.get_parameter(name)
    except AttributeError:
        return False
    return True


def _survival(
    source: ModelSource, weight_before: Callable[[str], Tensor | None], rounded: Round
) -> Survival:
    merged = Merged(source)
    size = kept = error = 0.0
    for name, _ in source.outline.named_parameters():
        before = weight_before(name)
        if before is None:
            continue
        trained = merged.read(name)[tuple(map(slice, before.shape))]  # without any new rows
        change = trained - before
        if not change.any():
            continue
        exported_change = rounded(name, trained).float() - before
        size += float(change.square().sum())
        kept += float((exported_change * change).sum())
        error += float((exported_change - change).square().sum())
    return Survival(kept / size, math.sqrt(error / size)) if size else Survival(1.0, 0.0)
