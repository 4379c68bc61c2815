"""The manifest: what a checkpoint holds, and where. docs/run-folder.md describes the format."""

import hashlib
import json
import math
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, NonNegativeInt, ValidationError, model_validator

from moe_train.errors import UserError
from moe_train.files import sha256
from moe_train.models.initial_weights import plain_name

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
_CHECKSUM = "sha256"


class DamagedCheckpoint(UserError):
    @classmethod
    def at(cls, folder: Path, damage: str) -> Self:
        return cls(f"the checkpoint {folder} is damaged: {damage}")


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
        raise ValueError(f"{name!r} lies outside the checkpoint")
    return name


FileName = Annotated[str, AfterValidator(_inside)]


class Slice(BaseModel):
    """Elements `offset` to `offset + length` of a flattened tensor, under its name in `file`."""

    file: FileName
    offset: NonNegativeInt
    length: NonNegativeInt


class TensorEntry(BaseModel):
    shape: tuple[NonNegativeInt, ...]
    slices: list[Slice]

    @model_validator(mode="after")
    def _check_cover(self) -> Self:
        ends = [0, *(part.offset + part.length for part in self.slices)]
        if ends != [*(part.offset for part in self.slices), math.prod(self.shape)]:
            raise ValueError("its slices do not cover it exactly once")
        return self


class FileEntry(BaseModel):
    size: NonNegativeInt
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: NonNegativeInt
    config: dict[str, Any]
    backbone: dict[str, Any]  # the model's transformers config
    generation: dict[str, Any] = {}  # and its generation config
    optimizer_counters: dict[str, float]  # its state's tensors of one value
    optimizer_numbers: dict[str, int | float] = {}  # and its plain numbers
    state: dict[str, Any]  # of the trainer and its callbacks
    tensors: dict[str, TensorEntry]
    files: dict[FileName, FileEntry]

    def save(self, folder: Path) -> None:
        content = json.loads(self.model_dump_json())
        text = json.dumps(content | {_CHECKSUM: _checksum(content)}, separators=(",", ":"))
        (folder / MANIFEST).write_text(text, encoding="utf-8")


def _checksum(content: dict[str, Any]) -> str:
    rest = {key: value for key, value in content.items() if key != _CHECKSUM}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def model_key(name: str) -> str:
    return f"model/{plain_name(name)}"


def optimizer_key(state: str, name: str) -> str:
    return f"optimizer/{state}/{name}"


def describe_file(path: Path) -> FileEntry:
    return FileEntry(size=path.stat().st_size, sha256=sha256(path))


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        newer = isinstance(version, int) and version > FORMAT_VERSION
        manifest = None if newer else Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DamagedCheckpoint.at(folder, f"{place} in {MANIFEST}: {first['msg']}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedCheckpoint.at(folder, f"cannot read {MANIFEST} ({error})") from error
    if manifest is None:
        raise UserError(
            f"{folder} has checkpoint format {version}, but this moe-train reads up to "
            f"{FORMAT_VERSION}; upgrade moe-train"
        )
    if _CHECKSUM in content and content[_CHECKSUM] != _checksum(content):
        raise DamagedCheckpoint.at(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def check_files(folder: Path, files: dict[str, FileEntry]) -> None:
    for name, entry in files.items():
        if not (folder / name).is_file():
            raise DamagedCheckpoint.at(folder, f"{name} is missing")
        if describe_file(folder / name) != entry:
            raise DamagedCheckpoint.at(folder, f"{name} does not match its checksum")
