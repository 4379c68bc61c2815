"""What a run keeps of its pretrained model's files, so that an export can have all that they had.

It is written once. Each checkpoint has hard links to it, and so is whole wherever it is moved.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from moe_train.checkpoint.manifest import FileEntry, FileName, describe_file
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import link_or_copy, publish_folder, remove_folder, writing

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


def is_original(folder: Path) -> bool:
    """Return whether a folder is a run's, and not a user's of the same name.

    It is known by its index or, if that is damaged, by its copies in the checkpoints.
    """
    try:
        OriginalIndex.model_validate_json((folder / INDEX_FILE).read_bytes())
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
        return cls(run.original, describe_file(run.original / INDEX_FILE))


def replace_original(folder: Path, write: Callable[[Path], None]) -> None:
    """Replace a run's folder of that name with the one that `write` makes, if it makes one."""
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
