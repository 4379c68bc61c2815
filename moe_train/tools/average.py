"""`moe_train.average`: a checkpoint whose weights are the mean of others'."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_train.arguments import PathName, type_checked
from moe_train.checkpoint.manifest import LINEAGE, TOKENIZER, describe_file, model_key
from moe_train.checkpoint.original import INDEX, ORIGINAL
from moe_train.checkpoint.slices import SavedSlice, save_shards, tensor_entries
from moe_train.config.model import OF_THE_RUN
from moe_train.config.training import ALL_EXPERTS, WITHOUT_LORA
from moe_train.config.tree import differences, merge
from moe_train.errors import UserError
from moe_train.exporting.draft import drafted, prepare_output
from moe_train.files import user_path
from moe_train.loading.opening import open_run
from moe_train.loading.run_source import RunSource
from moe_train.loading.views import Merged
from moe_train.models.initial_weights import whole_shards
from moe_train.progress import tracked
from moe_train.records import Shard

_FILE_BYTES = 500_000_000
# An average has its adapters merged and its weights expanded.
_PLAIN_SETTINGS = {"model": {"quantize": None}, "train": WITHOUT_LORA | ALL_EXPERTS}


@type_checked
def average(*checkpoints: PathName, out: PathName) -> Path:
    """Write the mean of their weights to a new or empty folder, as `moe-train average` does.

    Args:
        checkpoints: two or more that have a common ancestor. A run folder stands for its newest.
    """
    if len(checkpoints) < 2:
        raise UserError("an average takes two or more checkpoints, such as RUN/checkpoints/step-*")
    folder = user_path(out).resolve()
    prepare_output(folder)
    sources = [open_run(checkpoint, newest_only=True).with_heads() for checkpoint in checkpoints]
    latest = max(sources, key=lambda source: source.checkpoint.manifest.step)
    for source in sources:
        _check_alike(source, latest)
    lineage = _common_lineage(sources)

    manifest = latest.checkpoint.manifest
    files = {name: entry for name, entry in manifest.files.items() if name.startswith(TOKENIZER)}
    averaged = [str(source.checkpoint.folder.absolute()) for source in sources]
    with drafted(folder) as draft:
        slices: list[SavedSlice] = []
        for number, shards in enumerate(_means_by_file(sources, latest)):
            path = draft / f"model-{number:05d}.safetensors"
            slices += save_shards(path, shards)
            files[path.name] = describe_file(path)
        shutil.copytree(latest.checkpoint.folder / TOKENIZER, draft / TOKENIZER)
        latest.keep_original(draft / ORIGINAL)
        if (draft / INDEX).exists():
            files[INDEX] = describe_file(draft / INDEX)
        changes = {
            "config": merge(manifest.config, _PLAIN_SETTINGS),
            "state": manifest.state | {"metrics": {}, "averaged": averaged, LINEAGE: lineage},
            "tensors": tensor_entries(slices),
            "unchanged": {},
            "files": files,
            "optimizer_counters": {},
            "optimizer_numbers": {},
        }
        manifest.model_copy(update=changes).save(draft)
    return folder


def _check_alike(source: RunSource, other: RunSource) -> None:
    differing = differences(_model_settings(source), _model_settings(other))
    keys = [key for key in differing if key not in OF_THE_RUN]
    if source.tokenizer().get_vocab() != other.tokenizer().get_vocab():
        keys.append("their tokenizers")
    if not keys and _plain_names(source) != _plain_names(other):
        keys.append("their tensors")
    if keys:
        raise UserError(
            f"{source.checkpoint.folder} and {other.checkpoint.folder} cannot be averaged, since "
            f"they differ in {', '.join(keys)}"
        )


def _model_settings(source: RunSource) -> dict[str, Any]:
    config = source.settings.at(source.checkpoint.manifest.step)
    return config.model_dump(mode="json", include={"model"})


def _common_lineage(sources: list[RunSource]) -> list[str]:
    """Return all their ancestors. Refuse unrelated weights, whose mean is worse than any of them.

    Checkpoints that are alike and have a pretrained model all have the same one.
    """
    first, *others = sources
    lineage = set(first.checkpoint.manifest.state[LINEAGE])
    for source in others:
        ancestors = source.checkpoint.manifest.state[LINEAGE]
        if lineage.isdisjoint(ancestors) and not first.settings.model.pretrained:
            raise UserError(
                f"{first.checkpoint.folder} and {source.checkpoint.folder} have no common "
                "ancestor, so their mean would be worse than either. Average checkpoints of one "
                "run, or of runs that began from it with run.fork_from or run.init_from"
            )
        lineage.update(ancestors)
    return sorted(lineage)


def _plain_names(source: RunSource) -> list[str]:
    """Return the names of the checkpoint's tensors, but for those that merging removes."""
    return sorted(source.names - source.added)


def _means_by_file(sources: list[RunSource], latest: RunSource) -> Iterator[dict[str, Shard]]:
    """Yield the means, a file's worth at a time. A tensor of whole numbers is the latest one's."""
    merged = [Merged(source) for source in sources]
    merged_latest = merged[sources.index(latest)]
    shards: dict[str, Shard] = {}
    for name in tracked("averaging", _plain_names(latest)):
        if sum(shard.values.nbytes for shard in shards.values()) >= _FILE_BYTES:
            yield shards
            shards = {}
        tensor = merged_latest.read(name)
        if tensor.is_floating_point():
            tensor = _mean(merged, name)
        [shards[model_key(name)]] = whole_shards([(name, tensor)])
    yield shards


def _mean(sources: list[Merged], name: str) -> Tensor:
    total = sources[0].read(name).double()
    for source in sources[1:]:
        total += source.read(name)
    return (total / len(sources)).float()
