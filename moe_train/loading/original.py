"""Writes and reads a run's `original` folder, which has its pretrained model's files."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from moe_train.checkpoint.file_copies import ModelFile
from moe_train.checkpoint.manifest import FileEntry
from moe_train.checkpoint.original import OF_A_PROCESSOR, ORIGINAL, OriginalIndex
from moe_train.checkpoint.shared_files import blob_checksum, damage_of_shared, describe_shared
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.errors import UserError
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.files.weight_files import WeightFiles

if TYPE_CHECKING:
    from moe_train.loading.transformers_source import TransformersSource

logger = logging.getLogger(__name__)

_FILE_BYTES = 500_000_000
_CONFIG = "config.json"

# Opens a whole folder, given its files' entries.
OpenModel = Callable[[Path, Mapping[str, FileEntry]], "TransformersSource"]


def write_original(folder: Path, model: "TransformersSource") -> None:
    """Make the folder, with only what an export needs beside the tensors that a run holds."""
    folder.mkdir()
    if carried := model.conversions.unused:
        logger.info("%d tensors, such as %s, are kept for exports", len(carried), carried[0])
        write_weights(folder, ((key, model.weights.read(key)) for key in carried), _FILE_BYTES)
    _copy_files(folder, model, (_CONFIG, *OF_A_PROCESSOR))
    _index_of(folder, model, {}).save(folder)


def begin_whole_original(folder: Path, model: "TransformersSource") -> None:
    """Make the folder, with all of the model's files but those of its weights and its tokenizer."""
    folder.mkdir()
    index = [model.weights.index.name] if model.weights.index else []
    _copy_files(folder, model, (_CONFIG, "generation_config.json", *OF_A_PROCESSOR, *index))
    if not (folder / _CONFIG).exists() or read_json(folder / _CONFIG) != model.stated_settings():
        raise UserError(f"the {_CONFIG} of {model.name} has changed since it was read; start again")


def finish_whole_original(
    folder: Path, model: "TransformersSource", weights: Mapping[str, FileEntry]
) -> None:
    """Write the folder's index, given the entries of the weights' files."""
    _index_of(folder, model, weights).model_copy(update={"is_whole": True}).save(folder)


def weight_files_of(model: "TransformersSource") -> list[ModelFile]:
    return [ModelFile(file, model.fixed_checksum(file.path)) for file in model.weights.files]


def _copy_files(folder: Path, model: "TransformersSource", names: Iterable[str]) -> None:
    for name in names:
        if path := model.model_files.find(name):
            shutil.copyfile(path, folder / name)


def _index_of(
    folder: Path, model: "TransformersSource", known: Mapping[str, FileEntry]
) -> OriginalIndex:
    names = sorted({*known, *(path.name for path in folder.iterdir())})
    return OriginalIndex(
        dtypes={key: header.dtype for key, header in model.weights.stored.items()},
        carried=model.conversions.unused,
        files={name: known.get(name) or describe_shared(folder / name) for name in names},
    )


class Original:
    """A checkpoint's copy of the folder. Each file is checked when it is asked for."""

    def __init__(
        self,
        folder: Path,
        check_file: Callable[[str, FileEntry], None],
        open_model: OpenModel | None = None,
    ) -> None:
        """Read the index. `check_file` takes a name in the checkpoint, and repairs or raises."""
        self.folder = folder
        self._check_file = check_file
        self._open_model = open_model
        self._index = OriginalIndex.of(folder)
        self.dtypes = self._index.dtypes
        self.carried = self._index.carried

    @cached_property
    def model(self) -> "TransformersSource | None":
        """The pretrained model, if all of its files are here."""
        if not (self._index.is_whole and self._open_model):
            return None
        return self._open_model(self.checked_folder(), self._index.files)

    def has_files_of(self, pretrained: "TransformersSource") -> bool:
        """Return whether its weights and their config are that model's, byte for byte."""
        config = pretrained.model_files.find(_CONFIG)
        if not (self._index.is_whole and config):
            return False
        index = [pretrained.weights.index] if pretrained.weights.index else []
        return all(map(self._has_file, [config, *index, *pretrained.weights.paths]))

    def _has_file(self, path: Path) -> bool:
        if (entry := self._index.files.get(path.name)) is None:
            return False
        named = blob_checksum(path)
        return named == entry.sha256 if named else not damage_of_shared(path, entry)

    def file(self, name: str) -> Path:
        self._check_file(f"{ORIGINAL}/{name}", self._index.files[name])
        return self.folder / name

    def checked_folder(self) -> Path:
        for name in self._index.files:
            self.file(name)
        return self.folder

    def processor_files(self) -> list[Path]:
        return [self.file(name) for name in OF_A_PROCESSOR if name in self._index.files]

    def carried_bytes(self) -> int:
        """Return the size of the `carried` tensors, as they are read."""
        return sum(self.weights.stored[key].nbytes for key in self.carried)

    def read(self, key: str) -> Tensor:
        """Return one of the `carried` tensors."""
        return self.weights.read(key)

    @cached_property
    def weights(self) -> WeightFiles:
        """The files that have the `carried` tensors."""
        if self.model:
            return self.model.weights
        return WeightFiles(ModelFiles(str(self.checked_folder())))
