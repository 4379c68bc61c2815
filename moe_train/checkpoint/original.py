"""What a run keeps of its pretrained model's files, so that an export can have all that they had.

It is written once. Each checkpoint has hard links to it, and so is whole wherever it is moved.
"""

import logging
import shutil
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.checkpoint.manifest import FileEntry, FileName, describe_file
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import link_or_copy, publish_folder, remove_folder, writing
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.transformers_source import Pretrained
from moe_train.records import Shard

logger = logging.getLogger(__name__)

ORIGINAL = "original"
_INDEX = "index.json"
INDEX = f"{ORIGINAL}/{_INDEX}"
# A hub's files cannot be listed offline.
OF_A_PROCESSOR = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
_SHARD_BYTES = 500_000_000


class _Index(BaseModel):
    dtypes: dict[str, str]  # of every tensor in the model's files, as safetensors names them
    carried: list[str]  # those that the run's model has no place for, and that are here
    files: dict[FileName, FileEntry]


def write_original(source: Pretrained, folder: Path) -> None:
    folder.mkdir()
    if carried := source.conversions.unused:
        logger.info("%d tensors, such as %s, are kept for exports", len(carried), carried[0])
        write_weights(folder, ((key, source.weights.read(key)) for key in carried), _SHARD_BYTES)
    for name in ("config.json", *OF_A_PROCESSOR):
        if path := source.files.find(name):
            shutil.copyfile(path, folder / name)
    dtypes = {key: stored.dtype for key, stored in source.weights.stored.items()}
    files = {path.name: describe_file(path) for path in sorted(folder.iterdir())}
    index = _Index(dtypes=dtypes, carried=carried, files=files)
    (folder / _INDEX).write_text(index.model_dump_json(), encoding="utf-8")


def is_original(folder: Path) -> bool:
    """Tell it from a user's folder of that name: by its index, or else by its copies."""
    try:
        _Index.model_validate_json((folder / _INDEX).read_bytes())
    except (OSError, ValidationError):
        copies = RunFolder(folder.parent).checkpoints.glob(f"step-*/{ORIGINAL}")
        return folder.is_dir() and any(_names_in(folder) <= _names_in(copy) for copy in copies)
    return True


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


class KeptOriginal(NamedTuple):
    """A run's folder of that name, and its index as it was when the run started."""

    folder: Path
    index_entry: FileEntry  # the index has the other files' checksums

    @classmethod
    def of(cls, run: RunFolder) -> Self | None:
        if not is_original(run.original):
            return None
        return cls(run.original, describe_file(run.original / _INDEX))


def replace_original(folder: Path, write: Callable[[Path], None]) -> None:
    """With the folder that `write` makes, if it makes one."""
    draft = folder.with_name(f".{folder.name}.partial")
    with writing(folder):
        remove_folder(draft)
        if is_original(folder):
            remove_folder(folder.rename(draft))
        write(draft)
        if draft.exists() and folder.exists():
            remove_folder(draft)
            raise UserError(
                f"the run needs {folder} for itself; move it, or choose another run.dir"
            )
        if draft.exists():
            publish_folder(draft, folder)


def link_original(folder: Path, to: Path) -> None:
    shutil.copytree(folder, to, copy_function=link_or_copy)


class Original:
    def __init__(self, folder: Path, check_file: Callable[[str, FileEntry], None]) -> None:
        """`check_file` takes a name in the checkpoint, and repairs that file or raises."""
        self.folder, self._check_file = folder, check_file
        self._index = _Index.model_validate_json((folder / _INDEX).read_bytes())
        self.dtypes, self.carried = self._index.dtypes, self._index.carried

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
        """One of `carried`."""
        return self._weights.read(key)

    @cached_property
    def _weights(self) -> WeightFiles:
        return WeightFiles(ModelFiles(str(self.checked_folder())))

    def fill(self, model: PreTrainedModel, shards: Iterable[Shard]) -> None:
        """Whole tensors of a wrapper, outside its text model."""
        conversions = Conversions(model, self.carried)
        for name, _, _, values in shards:
            if not conversions.keys_of(name):
                raise UserError(f"the model needs {name}, which the pretrained one lacked")
            values.copy_(conversions.assemble(name, self.read).flatten())
