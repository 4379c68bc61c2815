"""`moe_train.prune`."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.analysis.survey import kept_apart, survey
from moe_train.data.packing import Row
from moe_train.data.sampler import evenly_spaced
from moe_train.data.store import Store
from moe_train.errors import UserError, first_that_holds
from moe_train.exporting.draft import drafted, prepare_output
from moe_train.exporting.folder import form_of, write_folder
from moe_train.exporting.formats import DTYPE_NAMES
from moe_train.exporting.result import Exported
from moe_train.files import user_path
from moe_train.inference.model_choice import open_model
from moe_train.inference.samples import Data, in_batches, stores_of
from moe_train.loading.frozen_model import collect_dropped, frozen_model
from moe_train.loading.saved_model import SavedFiles, SavedModel, SavedRun
from moe_train.models.readout import target_loss
from moe_train.records import IGNORE, Batch
from moe_train.tools.prune.ranking import best, merits
from moe_train.tools.prune.smaller import Smaller

logger = logging.getLogger(__name__)

METHODS = "total", "reap", "frequency", "random"
_HELD_OUT = 5  # one sequence in so many


class Pruned(NamedTuple):
    dir: Path
    experts: int  # that each layer had
    kept: dict[int, list[int]]  # by layer, their earlier numbers
    loss_before: dict[str, float]  # on held-out text, by data set
    loss_after: dict[str, float]
    # For a run, as `Exported` has them. The share is of the change to all its experts.
    change_kept: float | None = None
    widened: str | None = None


def prune(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    data: Data,
    *,
    keep: float = 0.75,
    method: str = "total",
    tokens: int = 16384,
    seed: int | None = None,
    seq_len: int | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
) -> Pruned:
    """Write a model with fewer experts to a new or empty folder, as `moe-train prune` does.

    Args:
        model: a run, a checkpoint, a transformers folder, or a hub id at `revision`.
        data: a file, folder, glob or hub dataset, or a list of them, which count equally.
        keep: the share of each layer's experts that stays.
        method: `total`, `reap`, `frequency` or `random`, which takes `seed`.
        tokens: about how many to rank the experts on. A quarter as many are held out.
        dtype: for a run, as in `export`. Any other model keeps its own.
    """
    faults = {
        f"the method must be one of {', '.join(METHODS)}, not {method}": method not in METHODS,
        f"keep must lie between 0 and 1, and {keep} does not": not 0 < keep < 1,
        f"tokens must be at least 1, not {tokens}": tokens < 1,
        "only the method random takes a seed": seed is not None and method != "random",
        f"the dtype must be one of {', '.join(DTYPE_NAMES)}": dtype not in (None, *DTYPE_NAMES),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    prepare_output(folder := user_path(out).resolve())
    opened = open_model(model, revision)
    with drafted(folder) as draft, _as_files(opened.saved, draft.parent, dtype) as files:
        saved, exported = files
        smaller, device = Smaller(saved, keep), opened.ranks.device
        stores = stores_of(opened, data, seq_len, text_field, encoding)
        sample, held_out = split_rows(stores, opened.config.data.seq_len, tokens)
        whole = frozen_model(saved, device, may_stream=True)
        logger.info("ranking the experts, and measuring the loss")
        layers = survey(whole, kept_apart(whole, sample)).layers
        before = losses(whole, held_out)
        del whole
        collect_dropped()
        kept = {
            block: best(merits(layer, method, seed or 0, block), smaller.count, smaller.groups)
            for block, layer in layers.items()
        }
        smaller.write(draft, kept)
        written = SavedFiles(str(draft), trusted=saved.files.trusted)
        after = losses(frozen_model(written, device, may_stream=True), held_out)
    numbers = {block: own.tolist() for block, own in kept.items()}
    pruned = Pruned(folder, smaller.experts, numbers, before, after)
    if exported:
        return pruned._replace(change_kept=exported.kept, widened=exported.widened)
    return pruned


def split_rows(
    stores: dict[str, Store], length: int, tokens: int
) -> tuple[list[Batch], dict[str, list[Batch]]]:
    """The sample, and each data set's held-out sequences, which come from its end."""
    wanted = max(2, tokens * _HELD_OUT // (_HELD_OUT - 1) // (length * len(stores)))
    sample: list[Row] = []
    held_out = {}
    for name, store in stores.items():
        if len(rows := evenly_spaced([store], length, wanted)) < 2:
            raise UserError(f"{name} fills one sequence, so none can be held out; add text")
        held = max(1, len(rows) // _HELD_OUT)
        sample += rows[:-held]
        held_out[name] = in_batches(rows[-held:], length)
    return in_batches(sample, length), held_out


@torch.no_grad()
def losses(model: PreTrainedModel, batches: dict[str, list[Batch]]) -> dict[str, float]:
    def mean(own: list[Batch]) -> float:
        total = sum(target_loss(model, batch.to(model.device)).item() for batch in own)
        return total / max(1, sum(int((batch.targets != IGNORE).sum()) for batch in own))

    return {name: mean(kept_apart(model, own)) for name, own in batches.items()}


@contextmanager
def _as_files(
    saved: SavedModel, scratch: Path, dtype: str | None
) -> Iterator[tuple[SavedFiles, Exported | None]]:
    """A run is exported first."""
    if isinstance(saved, SavedFiles):
        if dtype:
            raise UserError(f"--dtype is for a run, and {saved.name} keeps its own; drop it")
        yield saved, None
        return
    assert isinstance(saved, SavedRun)
    if (form := form_of(saved.checkpoint)).obstacle:
        raise UserError(f"{saved.name} has no class in transformers to prune: {form.obstacle}")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        exported = write_folder(saved.checkpoint, form, Path(folder), dtype, 2_000_000_000)
        files = SavedFiles(folder)
        files.name = saved.name  # for messages
        yield files, exported
