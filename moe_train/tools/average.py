"""`moe_train.average`: a checkpoint whose weights are the mean of others'."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_train.checkpoint.catalog import open_newest
from moe_train.checkpoint.lineage import LINEAGE, lineage_of
from moe_train.checkpoint.manifest import FORMAT_VERSION, TOKENIZER, describe_file, model_key
from moe_train.checkpoint.original import ORIGINAL, link_original
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.slices import SavedSlice, save_shards, tensor_entries
from moe_train.config.model import OF_THE_RUN
from moe_train.config.training import ALL_EXPERTS, WITHOUT_LORA
from moe_train.config.tree import differences, merge
from moe_train.errors import UserError
from moe_train.exporting.draft import drafted, prepare_output
from moe_train.files import user_path
from moe_train.models.initial_weights import whole_shards
from moe_train.models.moe.experts import is_factor
from moe_train.models.moe.selected import is_selected
from moe_train.records import Shard

_FILE_BYTES = 500_000_000
# Its adapters are merged, and its weights expanded.
_PLAIN = {"model": {"quantize": None}, "train": WITHOUT_LORA | ALL_EXPERTS}


def average(*checkpoints: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Write the mean of their weights to a new or empty folder, as `moe-train average` does.

    Args:
        checkpoints: two or more that have a common ancestor. A run folder stands for its newest.
    """
    folder = user_path(out).resolve()
    if len(checkpoints) < 2:
        raise UserError("an average takes two or more checkpoints, such as RUN/checkpoints/step-*")
    prepare_output(folder)
    opened = list(map(open_newest, checkpoints))
    last = max(opened, key=lambda checkpoint: checkpoint.manifest.step)
    for checkpoint in opened:
        _check_alike(checkpoint, last)
    lineage = _common_lineage(opened)
    with drafted(folder) as draft:
        stored: list[SavedSlice] = []
        files = {
            n: x for n, x in last.manifest.files.items() if n.startswith((TOKENIZER, ORIGINAL))
        }
        for number, shards in enumerate(_means(opened, last)):
            stored += save_shards(path := draft / f"model-{number:05d}.safetensors", shards)
            files[path.name] = describe_file(path)
        shutil.copytree(last.folder / TOKENIZER, draft / TOKENIZER)
        if last.original:
            link_original(last.original.checked_folder(), draft / ORIGINAL)
        sources = [str(checkpoint.folder.absolute()) for checkpoint in opened]
        changes: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": merge(last.manifest.config, _PLAIN),
            "state": last.manifest.state | {"metrics": {}, "averaged": sources, LINEAGE: lineage},
            "tensors": tensor_entries(stored),
            "files": files,
        }
        changes |= {"optimizer_counters": {}, "optimizer_numbers": {}}
        last.manifest.model_copy(update=changes).save(draft)
    return folder


def _check_alike(checkpoint: Checkpoint, other: Checkpoint) -> None:
    models = (
        own.config().at(own.manifest.step).model_dump(mode="json", include={"model"})
        for own in (checkpoint, other)
    )
    keys = [key for key in differences(*models) if key not in OF_THE_RUN]
    if checkpoint.tokenizer().get_vocab() != other.tokenizer().get_vocab():
        keys.append("their tokenizers")
    if not keys and _names(checkpoint) != _names(other):
        keys.append("their tensors")
    if keys:
        raise UserError(
            f"{checkpoint.folder} and {other.folder} cannot be averaged, since they differ in "
            f"{', '.join(keys)}"
        )


def _common_lineage(checkpoints: list[Checkpoint]) -> list[str]:
    """Refuse unrelated weights, whose mean is worse than any of them.

    Checkpoints that are alike and have a pretrained model all have the same one.
    """
    first, *others = checkpoints
    lineage = lineage_of(first.folder)
    for checkpoint in others:
        ancestors = lineage_of(checkpoint.folder)
        if lineage.isdisjoint(ancestors) and not first.config().model.pretrained:
            raise UserError(
                f"{first.folder} and {checkpoint.folder} have no common ancestor, so their mean "
                "would be worse than either. Average checkpoints of one run, or of runs that "
                "began from it with run.fork_from or run.init_from"
            )
        lineage |= ancestors
    return sorted(lineage)


def _names(checkpoint: Checkpoint) -> list[str]:
    keys = (key.partition("/") for key in checkpoint.manifest.tensors)
    names = (name for kind, _, name in keys if kind == "model")
    return sorted(name for name in names if not (is_factor(name) or is_selected(name)))


def _means(checkpoints: list[Checkpoint], last: Checkpoint) -> Iterator[dict[str, Shard]]:
    """A file's worth at a time. A tensor of whole numbers is the last checkpoint's."""
    readers: list[Callable[[str], Tensor]] = [checkpoint.reader() for checkpoint in checkpoints]
    shards: dict[str, Shard] = {}
    for name in _names(last):
        if sum(shard.values.nbytes for shard in shards.values()) >= _FILE_BYTES:
            yield shards
            shards = {}
        if (mean := readers[checkpoints.index(last)](name)).is_floating_point():
            total = sum((read(name).double() for read in readers), mean.new_zeros(()))
            mean = (total / len(readers)).float()
        [shards[model_key(name)]] = whole_shards([(name, mean)])
    yield shards
