"""Writes and reads a run's `original` folder: what an export needs of the pretrained files."""

import logging
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from torch import Tensor

from moe_train.checkpoint.manifest import FileEntry, describe_file
from moe_train.checkpoint.original import INDEX_FILE, OF_A_PROCESSOR, ORIGINAL, OriginalIndex
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.files.weight_files import WeightFiles

logger = logging.getLogger(__name__)

_FILE_BYTES = 500_000_000


def write_original(
    folder: Path, model_files: ModelFiles, weights: WeightFiles, carried: list[str]
) -> None:
    """Make the folder. `carried` are the keys of the tensors that the run has no place for."""
    folder.mkdir()
    if carried:
        logger.info("%d tensors, such as %s, are kept for exports", len(carried), carried[0])
        write_weights(folder, ((key, weights.read(key)) for key in carried), _FILE_BYTES)
    for name in ("config.json", *OF_A_PROCESSOR):
        if path := model_files.find(name):
            shutil.copyfile(path, folder / name)
    index = OriginalIndex(
        dtypes={key: header.dtype for key, header in weights.stored.items()},
        carried=carried,
        files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
    )
    (folder / INDEX_FILE).write_text(index.model_dump_json(), encoding="utf-8")


class Original:
    """A checkpoint's copy of the folder. Each file is checked when it is asked for."""

    def __init__(self, folder: Path, check_file: Callable[[str, FileEntry], None]) -> None:
        """Read the index. `check_file` takes a name in the checkpoint, and repairs or raises."""
        self.folder = folder
        self._check_file = check_file
        self._index = OriginalIndex.model_validate_json((folder / INDEX_FILE).read_bytes())
        self.dtypes = self._index.dtypes
        self.carried = self._index.carried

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
        return sum(entry.size for entry in self._index.files.values())

    def read(self, key: str) -> Tensor:
        """Return one of the `carried` tensors."""
        return self.weights.read(key)

    @cached_property
    def weights(self) -> WeightFiles:
        """The files of the `carried` tensors."""
        return WeightFiles(ModelFiles(str(self.checked_folder())))
