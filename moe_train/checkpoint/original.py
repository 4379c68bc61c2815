"""What a run keeps of its pretrained model's files.

That is all of them, if its checkpoints take frozen weights from there, and otherwise what an export
needs. It is written once. Each checkpoint has hard links to it, and so is whole wherever it goes.
"""

import logging
import shutil
from pathlib import Path

from pydantic import BaseModel, ValidationError

from moe_train.checkpoint.manifest import FileEntry, FileName, describe_file
from moe_train.checkpoint.shared_files import damage_of_shared
from moe_train.config.run_folder import RunFolder
from moe_train.files import link_or_copy

logger = logging.getLogger(__name__)

ORIGINAL = "original"
INDEX_FILE = "index.json"
INDEX = f"{ORIGINAL}/{INDEX_FILE}"
# A hub's files cannot be listed offline.
OF_A_PROCESSOR = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


class OriginalIndex(BaseModel):
    dtypes: dict[str, str]  # of every tensor in the model's files, as safetensors names them
    carried: list[str]  # those that the run's model has no place for, and that are here
    files: dict[FileName, FileEntry]
    is_whole: bool = False  # the files are the model's own, as they are stored

    def save(self, folder: Path) -> None:
        """Write it without its defaults, so that a repair gives an earlier release's bytes."""
        text = self.model_dump_json(exclude_defaults=True)
        (folder / INDEX_FILE).write_text(text, encoding="utf-8")

    @classmethod
    def of(cls, folder: Path) -> "OriginalIndex":
        return cls.model_validate_json((folder / INDEX_FILE).read_bytes())


def is_original(folder: Path) -> bool:
    """Return whether a folder is a run's, and not a user's of the same name.

    It is known by its index or, if that is damaged, by its copies in the checkpoints.
    """
    try:
        OriginalIndex.of(folder)
    except (OSError, ValidationError):
        copies = RunFolder(folder.parent).checkpoints.glob(f"step-*/{ORIGINAL}")
        return folder.is_dir() and any(_names_in(folder) <= _names_in(copy) for copy in copies)
    return True


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def link_original(folder: Path, to: Path) -> None:
    shutil.copytree(folder, to, copy_function=link_or_copy)


class KeptOriginal:
    """A run's folder of that name, with the checksums that its files had when the run started."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.index_entry = describe_file(run.original / INDEX_FILE)
        self._files = OriginalIndex.of(run.original).files | {INDEX_FILE: self.index_entry}
        self._warnings: set[str] = set()

    def link_into(self, checkpoint: Path) -> None:
        """Give a new checkpoint the files. An earlier one's stands in for any that is damaged."""
        (checkpoint / ORIGINAL).mkdir()
        earlier = (folder / ORIGINAL for folder in self._run.checkpoint_folders())
        places = [self._run.original, *earlier]
        for name, entry in self._files.items():
            paths = [place / name for place in places]
            path = next((path for path in paths if not damage_of_shared(path, entry)), None)
            if path is None:
                path = paths[0]
                self._warn(f"{path} is damaged, and will have to be restored from the base model")
            if path.is_file() and not link_or_copy(path, checkpoint / ORIGINAL / name):
                self._warn(f"cannot link to {self._run.original}, so each checkpoint has a copy")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            logger.warning("%s", message)
        self._warnings.add(message)
