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

from moe_train.checkpoint.catalog import open_trained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import UserError, first_line
from moe_train.loading.opening import open_pretrained
from moe_train.loading.tensor_rows import read_whole
from moe_train.loading.upcycling import Upcycled
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of

logger = logging.getLogger(__name__)

LEAST_KEPT = 0.9

# Gives a weight, by name, as it was before some training. None is for one that training added.
Start = Callable[[str], Tensor | None]


class Survival(NamedTuple):
    """Each is a share of the length of the training's change to the weights."""

    kept: float  # the length of the exported change along the training's
    error: float  # the length of their difference


class Survivals(NamedTuple):
    """Each is None for a run that has no such change, or whose start cannot be read."""

    lora: Survival | None
    least_kept: float | None  # of the run's change, of its adapters', and of its ancestors' with it


def survivals(checkpoint: Checkpoint, rounded: Callable[[str, Tensor], Tensor]) -> Survivals:
    """Measure a fine-tune's change in the weights that `rounded` makes of its own."""
    config = checkpoint.config()
    if not config.is_fine_tune:
        return Survivals(None, None)
    lora = _survival(checkpoint, checkpoint.unmerged, rounded) if config.train.lora.rank else None
    measured = [lora] if lora else []
    if not lora or config.train.unfreeze or config.run.init_from:
        try:
            for start in _starts(checkpoint):
                held = partial(_as_held, checkpoint, start) if config.model.quantize else start
                measured.append(_survival(checkpoint, held, rounded))
        except UserError as error:
            logger.info("cannot read the weights that the run started from: %s", first_line(error))
            return Survivals(lora, None)
    return Survivals(lora, min(survival.kept for survival in measured))


def _starts(checkpoint: Checkpoint) -> Iterator[Start]:
    """Yield the weights of the run's parent, of that one's, and so on back to the first model."""
    config = checkpoint.config()
    seen = set[Path]()
    while config.run.init_from:
        parent = open_trained(config.run.init_from)
        if parent.folder in seen:
            raise UserError(f"{config.run.init_from} has been replaced by a later run")
        seen.add(parent.folder)
        yield _weights_of(parent)
        config = parent.config()
    if config.model.pretrained:
        source = Merged(open_pretrained(config.model))
        start = (
            Upcycled(source, config) if architecture_of(checkpoint.backbone()).is_ours else source
        )
        yield lambda name: None if (tensor := start.tensor(name)) is None else read_whole(tensor)


def _weights_of(parent: Checkpoint) -> Start:
    names = dict(parent.skeleton().named_parameters()).keys()
    read = parent.reader()
    return lambda name: read(name) if name in names else None


def _as_held(checkpoint: Checkpoint, read: Start, name: str) -> Tensor | None:
    """What quantising did to a weight is no part of the training's change."""
    weight = read(name)
    if weight is None:
        return None
    is_same_shape = weight.shape == checkpoint.unmerged(name).shape  # new tokens add rows
    return checkpoint.rounded(name, weight) if is_same_shape else weight


def _survival(
    checkpoint: Checkpoint, start: Start, rounded: Callable[[str, Tensor], Tensor]
) -> Survival:
    read = checkpoint.reader()
    size = kept = error = 0.0
    for name, _ in checkpoint.skeleton().named_parameters():
        if (before := start(name)) is None:
            continue
        trained = read(name).float()[tuple(map(slice, before.shape))]  # without any new rows
        change = trained - before
        if not change.any():
            continue
        exported_change = rounded(name, trained).float() - before
        size += float(change.square().sum())
        kept += float((exported_change * change).sum())
        error += float((exported_change - change).square().sum())
    return Survival(kept / size, math.sqrt(error / size)) if size else Survival(1.0, 0.0)
