"""Chooses the files that a source reads: of a dataset's folder, those of one split."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.folders import TRAIN, DatasetFolder, held_out_split, open_folder
from moe_train.data.locations import hub_name, is_hub, is_local, matches, walk
from moe_train.data.modality import modality_of
from moe_train.data.readers.hub import hub_splits
from moe_train.errors import UserError

logger = logging.getLogger(__name__)


class Listing(NamedTuple):
    """The files that a source's local paths name."""

    files: list[Path]
    unread: list[Path]  # those in its folders that may be data, but are in no split
    other_splits: list[str]

    def report(self, label: str) -> None:
        if self.other_splits:
            logger.info("%s: these splits are not read: %s", label, ", ".join(self.other_splits))
        if self.unread:
            logger.warning(
                "%s: left out %d file(s) that are no part of its data, such as %s; a glob such as "
                "FOLDER/** reads every file",
                *(label, len(self.unread), self.unread[0].name),
            )


def list_files(source: SourceConfig, data: DataConfig) -> Listing:
    """List a source's files, each once. A folder gives those of the source's split."""
    files: list[Path] = []
    unread: list[Path] = []
    other_splits: list[str] = []
    has_splits = any(map(is_hub, source.path))
    for path in _local_paths(source):
        if not path.is_dir():
            files.append(path)
            continue
        dataset = _dataset_in(path, source, data)
        has_splits = True
        if source.split not in dataset.splits:
            raise UserError(
                f"{path} has no split {source.split!r}; set the source's `split` to one of "
                f"{', '.join(dataset.splits)}, or name its files with a glob"
            )
        if not dataset.splits[source.split]:
            raise UserError(f"{path} holds no files of data in its split {source.split!r}")
        files += dataset.splits[source.split]
        unread += dataset.unread
        other_splits += [name for name in dataset.splits if name != source.split]
    if not has_splits and (source.split != TRAIN or source.subset):
        raise UserError(
            f"`{'subset' if source.subset else 'split'}` has no effect on "
            f"{', '.join(source.path)}, since it is for a dataset's folder or a hub dataset; "
            "remove it from that source"
        )
    for file in files:
        if not file.is_file():
            raise UserError(
                f"{file} is missing, or is a pipe, a device or a broken link; give a regular file"
            )
    return Listing(list(dict.fromkeys(files)), unread, list(dict.fromkeys(other_splits)))


def _local_paths(source: SourceConfig) -> Iterator[Path]:
    """Yield a source's files and folders, but no folder whose content the glob matches too."""
    for location in filter(is_local, source.path):
        paths = matches(location)
        parents = {parent for path in paths for parent in path.parents}
        for path in paths:
            is_empty_match = len(paths) > 1 and path.is_dir() and not any(walk(path))
            if path not in parents and not is_empty_match:
                yield path


def _dataset_in(folder: Path, source: SourceConfig, data: DataConfig) -> DatasetFolder:
    any_file = (source.format or data.format) == "text" or modality_of(data).reads_bytes
    return open_folder(folder, sorted(walk(folder)), source.subset, any_file)


def with_validation_splits(data: DataConfig) -> DataConfig:
    """Return a copy in which each source of `data.val` names the split that it is to read."""
    val = data.val and {
        name: source.model_copy(update={"split": _validation_split(source, data)})
        for name, source in data.val.items()
    }
    return data.model_copy(update={"val": val})


def _validation_split(source: SourceConfig, data: DataConfig) -> str:
    """Choose a source's split. `train` is the default, which a stored config has written out."""
    if source.split != TRAIN:
        return source.split
    names = _split_names(source, data)
    if len(names) == 1:
        return names[0]
    if not names or source.is_given("split"):
        return TRAIN
    return held_out_split(names, ", ".join(source.path))


def _split_names(source: SourceConfig, data: DataConfig) -> list[str]:
    folders = filter(Path.is_dir, _local_paths(source))
    names = [name for folder in folders for name in _dataset_in(folder, source, data).splits]
    for location in filter(is_hub, source.path):
        names += hub_splits(hub_name(location), source)
    return list(dict.fromkeys(names))


def pin_validation_splits(data: DataConfig) -> None:
    """Write into the config the splits that are chosen, or a resume would read `train`."""
    for source in (data.val or {}).values():
        if not source.is_given("split") and len(names := _split_names(source, data)) > 1:
            source.split = held_out_split(names, ", ".join(source.path))
