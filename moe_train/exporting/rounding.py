"""Measures how much of a fine-tune survives when its weights are rounded to 16 bits or fewer.

A change of less than half a unit in a weight's last place rounds back to where it started.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from moe_train.config.model import ModelConfig
from moe_train.errors import UserError, first_line
from moe_train.loading.opening import open_pretrained, open_run
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import common_pieces, map_rows, read_rows
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.upcycling import Upcycled
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.wrappers import is_text_only
from moe_train.models.mtp.heads import is_of_heads
from moe_train.progress import progress
from moe_train.records import LazyTensor
from moe_train_kernels.formats import Encoding

logger = logging.getLogger(__name__)

LEAST_KEPT = 0.9  # of the training's change, unless the user accepts less

# Takes a weight's name and some of its rows, and returns them in their dtype in the export.
Round = Callable[[str, Tensor], Tensor]
# Takes a weight's name, and returns it as it was before some change, or None if that added it.
Before = Callable[[str], Tensor | LazyTensor | None]


class Rounded(SourceView):
    """A source with everything merged, and its weights rounded as an export has them."""

    def __init__(self, source: ModelSource, rounded: Round) -> None:
        super().__init__(Merged(source))
        self._rounded = rounded
        self._parameters = dict(self.outline.named_parameters())

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name in self._parameters:
            return map_rows(partial(self._rounded, name), self.base.decoded(name))
        return self.base.tensor(name)

    def encoding(self, name: str) -> Encoding | None:
        return None


class Survival(NamedTuple):
    """What an export has of a change to the weights. Both are shares of that change's length.

    Neither tells enough alone: rounding at random keeps all of any change, and buries it in noise.
    """

    kept: float  # the length of the exported change along the training's
    noise: float  # its length across the training's

    @property
    def error(self) -> float:
        """The length of the difference between the two changes."""
        return math.hypot(1 - self.kept, self.noise)


class Survivals(NamedTuple):
    """Each is None for a model that has no such change, or whose start cannot be read."""

    lora: Survival | None
    worst: Survival | None  # of the adapters' change, and of the change since each earlier start


def is_fine_tune(source: ModelSource) -> bool:
    """Return whether the source holds a change to another model's weights."""
    return source.settings.is_fine_tune if isinstance(source, RunSource) else bool(source.adapters)


def exactly_kept(source: ModelSource) -> float | None:
    """Return `Exported.kept` for an export in fp32."""
    return 1.0 if is_fine_tune(source) else None


@progress("measuring what rounding keeps")
def survivals(source: ModelSource, exported: ModelSource) -> Survivals:
    """Measure a fine-tune's change in the weights of its export."""
    if not is_fine_tune(source):
        return Survivals(None, None)
    lora = _survival(source, source.decoded, exported) if source.adapters else None
    measured = [lora] if lora else []
    try:
        for start in _starts(source):
            start.check()
            before = partial(_weight_at_start, source, start)
            measured.append(_survival(source, before, exported))
    except UserError as error:
        if not _has_only_new_adapters(source):
            logger.info("cannot read the weights that the run started from: %s", first_line(error))
            return Survivals(lora, None)
    least_kept = min(survival.kept for survival in measured)
    most_noise = max(survival.noise for survival in measured)
    return Survivals(lora, Survival(least_kept, most_noise))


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
    pretrained = _pretrained_start(source, settings.model)
    if architecture_of(source.config).is_ours:
        yield Upcycled(Merged(pretrained), settings)
    elif pretrained.adapters or not _has_only_new_adapters(source):
        yield pretrained


def _pretrained_start(run: RunSource, settings: ModelConfig) -> ModelSource:
    """Open `model.pretrained`, from the run's own files if it has them: a user's may have changed.

    A run keeps only the base model of an adapter, so that stands in for an adapter that is gone.
    """
    kept = run.original and run.original.model
    if not kept:
        return reopen_pretrained(run, settings)
    try:
        pretrained = reopen_pretrained(run, settings)
    except UserError:
        return kept
    return pretrained if pretrained.adapters else kept


def _weight_at_start(
    source: ModelSource, start: ModelSource, name: str
) -> Tensor | LazyTensor | None:
    """Return a weight as it was at some start, or None if training added it.

    If the source quantised it, it is quantised too, since that is no part of the training's change.
    """
    merged = Merged(start)
    if not _has_weight(start, name) or merged.tensor(name) is None:
        return None
    weight = merged.decoded(name)
    if not (isinstance(source, RunSource) and source.settings.model.quantize):
        return weight
    if name not in start.adapters:
        return map_rows(partial(source.rounded, name), weight)
    frozen = start.decoded(name)  # the source has gone on with the adapter, beside this

    def read(rows: slice) -> Tensor:
        frozen_rows = read_rows(frozen, rows).float()
        return read_rows(weight, rows) - frozen_rows + source.rounded(name, frozen_rows)

    return LazyTensor(tuple(weight.shape), read)


def _has_weight(source: ModelSource, name: str) -> bool:
    try:
        source.outline.get_parameter(name)
    except AttributeError:
        return False
    return True


def _survival(source: ModelSource, weight_before: Before, exported: ModelSource) -> Survival:
    merged = Merged(source)

    def pieces() -> Iterator[list[Tensor]]:
        for name, _ in source.outline.named_parameters():
            if not is_of_heads(name) and (before := weight_before(name)) is not None:
                yield from common_pieces(before, merged.decoded(name), exported.decoded(name))

    return survival_in(pieces())


def survival_in(pieces: Iterable[Sequence[Tensor]]) -> Survival:
    """Measure a change in some weights. A piece has their old, trained and exported values."""
    trained_size = exported_size = overlap = 0.0  # the squared lengths, and the dot product
    for old, trained, exported in pieces:
        change = trained - old
        exported_change = exported - old
        trained_size += float(change.square().sum())
        exported_size += float(exported_change.square().sum())
        overlap += float((change * exported_change).sum())
    if not trained_size:
        return Survival(kept=1.0, noise=0.0)
    kept = overlap / trained_size
    return Survival(kept, noise=math.sqrt(max(0.0, exported_size / trained_size - kept**2)))
