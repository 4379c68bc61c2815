"""`moe_train.prune`: ranks a model's experts on some text, and writes it with the best of them."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.analysis.survey import kept_apart, survey
from moe_train.arguments import PathName, type_checked
from moe_train.data.given_rows import GivenData, as_locations
from moe_train.data.modality import FileOptions
from moe_train.data.packing import Row
from moe_train.data.sampler import evenly_spaced
from moe_train.data.store import Store
from moe_train.errors import UserError, first_that_holds
from moe_train.exporting.draft import drafted, prepare_output
from moe_train.exporting.folder import form_of, write_folder
from moe_train.exporting.formats import DTYPE_NAMES, QUANTIZED
from moe_train.exporting.result import Exported
from moe_train.files import user_path
from moe_train.inference.data import open_sample_text, sample_batches
from moe_train.inference.loaded_source import AnyModel, LoadedSource, open_model
from moe_train.inference.runner import Runner, running
from moe_train.inference.settings import settings_for
from moe_train.loading.materialization import collect_dropped
from moe_train.loading.source import ModelSource
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.readout import target_loss
from moe_train.progress import progress, tracked
from moe_train.records import IGNORE, Batch
from moe_train.tools.prune.ranking import METHODS, best, merits
from moe_train.tools.prune.smaller import SHARD_BYTES, SmallerModel

_HELD_OUT_ONE_IN = 5
_DTYPES = *DTYPE_NAMES, QUANTIZED


class Pruned(NamedTuple):
    dir: Path
    experts: int  # that each layer had
    kept: dict[int, list[int]]  # by layer, their earlier numbers
    loss_before: dict[str, float]  # on held-out text, by data set
    loss_after: dict[str, float]
    # For a fine-tune, as `Exported` has them. The share is of the change to all its experts.
    change_kept: float | None = None
    widened: str | None = None


@type_checked
def prune(
    model: AnyModel,
    out: PathName,
    data: GivenData,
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
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Pruned:
    """Write a model with fewer experts to a new or empty folder, as `moe-train prune` does.

    Args:
        model: a run, a checkpoint, a transformers or peft folder, a hub id at `revision`, or a
            loaded model.
        data: a file, folder, glob, hub dataset, `Dataset` or list of rows, or a list of data sets,
            which count equally.
        keep: the share of each layer's experts that stays.
        method: `total`, `reap`, `frequency` or `random`, which takes `seed`.
        tokens: about how many to rank the experts on. A quarter as many are held out.
        dtype: of the weights of a run or an adapter, as in `export`. Other models keep their own,
            but a quantised one is dequantised unless this is `quantized`.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    faults = {
        f"the method must be one of {', '.join(METHODS)}, not {method}": method not in METHODS,
        f"keep must lie between 0 and 1, and {keep} does not": not 0 < keep < 1,
        f"tokens must be at least 1, not {tokens}": tokens < 1,
        "only the method random takes a seed": seed is not None and method != "random",
        f"the dtype must be one of {', '.join(_DTYPES)}": dtype not in (None, *_DTYPES),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    folder = user_path(out).resolve()
    prepare_output(folder)
    paths = as_locations(data)
    source = open_model(model, revision, tokenizer)
    options = FileOptions(text_field, encoding)
    config, stores = open_sample_text(
        source, source.tokenizer(), settings_for(source), paths, options, seq_len
    )

    with drafted(folder) as draft, _as_files(source, draft.parent, dtype) as (whole, exported):
        smaller = SmallerModel(whole, keep, keeps_format=dtype == QUANTIZED)
        sample, held_out = _split(stores, config.data.seq_len, tokens)
        whole_config = settings_for(whole)
        with running(whole, whole_config) as runner, runner.computing():
            layers = survey(runner.model, kept_apart(runner.model, sample)).layers
            loss_before = losses(runner, held_out)
        del runner
        collect_dropped()

        kept = {
            block: best(merits(layer, method, seed or 0, block), smaller.count, smaller.groups)
            for block, layer in layers.items()
        }
        with progress("writing the smaller model"):
            smaller.write(draft, kept)
        written = TransformersSource(str(draft), trusted=whole.trusted)
        with running(written, whole_config) as runner:
            loss_after = losses(runner, held_out)
    return Pruned(
        dir=folder,
        experts=smaller.experts,
        kept={block: numbers.tolist() for block, numbers in kept.items()},
        loss_before=loss_before,
        loss_after=loss_after,
        change_kept=exported.kept if exported else None,
        widened=exported.widened if exported else None,
    )


def _split(
    stores: Mapping[str, Store], seq_len: int, tokens: int
) -> tuple[list[Batch], dict[str, list[Batch]]]:
    """Return the sample, and each data set's held-out sequences, which come from its end."""
    all_tokens = tokens * _HELD_OUT_ONE_IN // (_HELD_OUT_ONE_IN - 1)
    wanted = max(2, all_tokens // (seq_len * len(stores)))
    sample: list[Row] = []
    held_out = {}
    for name, store in stores.items():
        rows = evenly_spaced([store], seq_len, wanted)
        if len(rows) < 2:
            raise UserError(f"{name} fills one sequence, so none can be held out; add text")
        held = max(1, len(rows) // _HELD_OUT_ONE_IN)
        sample += rows[:-held]
        held_out[name] = sample_batches(rows[-held:], seq_len)
    return sample_batches(sample, seq_len), held_out


def losses(runner: Runner, by_data_set: Mapping[str, list[Batch]]) -> dict[str, float]:
    """Return the mean next-token loss on each data set."""
    summed_loss = partial(target_loss, runner.model)
    means = {}
    for name, packed in by_data_set.items():
        batches = kept_apart(runner.model, packed)
        total = sum(
            runner.observe(summed_loss, batch).item()
            for batch in tracked("measuring the loss", batches)
        )
        targets = sum(int((batch.targets != IGNORE).sum()) for batch in batches)
        means[name] = total / max(1, targets)
    return means


@contextmanager
def _as_files(
    source: ModelSource, scratch: Path, dtype: str | None
) -> Iterator[tuple[TransformersSource, Exported | None]]:
    """Yield the model as a transformers folder, and the export that made that, if one did."""
    if dtype == QUANTIZED and not isinstance(source, TransformersSource):
        raise UserError(
            f"--dtype {QUANTIZED} keeps the format of a model's files; export {source.name} with "
            "that dtype, and prune the export"
        )
    if dtype in DTYPE_NAMES and isinstance(source, TransformersSource | LoadedSource):
        raise UserError(f"--dtype is for a run or an adapter, and {source.name} keeps its own")
    if isinstance(source, TransformersSource):
        yield source, None
        return
    form = form_of(source)
    if form.obstacle:
        raise UserError(f"{source.name} has no class in transformers to prune: {form.obstacle}")
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        exported = write_folder(source, form, Path(folder), dtype, SHARD_BYTES)
        files = TransformersSource(folder, trusted=source.trusted)
        files.name = source.name  # for messages
        yield files, exported
