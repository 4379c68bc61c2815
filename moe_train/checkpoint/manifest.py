"""The manifest: what a checkpoint holds, and where. docs/file-formats.md describes the format."""

import json
import math
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

import torch
from pydantic import AfterValidator, BaseModel, NonNegativeInt, ValidationError, model_validator

from moe_train.errors import UserError
from moe_train.files import read_sealed_json, sealed_json, sha256
from moe_train.models.initial_weights import plain_name
from moe_train_kernels.formats import Encoding

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
BATCH = "batch.safetensors"  # what the source of batches has left over, if anything
# A key of the state: names for the runs that the weights descend from, by forks, `run.init_from`
# and averages. Related checkpoints have a name in common.
LINEAGE = "lineage"


class DamagedCheckpoint(UserError):
    @classmethod
    def at(cls, folder: Path, damage: str) -> Self:
        return cls(f"the checkpoint {folder} is damaged: {damage}")


def _require_inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ValueError(f"{name!r} lies outside the checkpoint")
    return name


FileName = Annotated[str, AfterValidator(_require_inside)]


class Slice(BaseModel):
    """Elements `offset` to `offset + length` of a flattened tensor, under its key in `file`."""

    file: FileName
    offset: NonNegativeInt
    length: NonNegativeInt


class TensorEntry(BaseModel):
    shape: tuple[NonNegativeInt, ...]
    slices: list[Slice]
    dtype: str | None = None  # as torch names it, if it was recorded
    encoding: Encoding | None = None  # if it has the held rows of a quantised weight

    @model_validator(mode="after")
    def _check_cover(self) -> Self:
        starts = [part.offset for part in self.slices]
        stops = [part.offset + part.length for part in self.slices]
        if [0, *stops] != [*starts, math.prod(self.shape)]:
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
    generation: dict[str, Any] = {}  # the model's generation config
    optimizer_counters: dict[str, float]  # the optimizer state's tensors of one value
    optimizer_numbers: dict[str, int | float] = {}  # the optimizer state's plain numbers
    state: dict[str, Any]  # of the trainer and its callbacks
    tensors: dict[str, TensorEntry]
    # The frozen weights that are in `original/`, with the dtype in which the run holds each.
    unchanged: dict[str, str] = {}
    files: dict[FileName, FileEntry]

    def save(self, folder: Path) -> None:
        text = sealed_json(json.loads(self.model_dump_json()))
        (folder / MANIFEST).write_text(text, encoding="utf-8")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str | None) -> torch.dtype | None:
    dtype = getattr(torch, name or "", None)
    return dtype if isinstance(dtype, torch.dtype) else None


def model_key(name: str) -> str:
    """Return the key of a weight or buffer among a manifest's tensors."""
    return f"model/{plain_name(name)}"


def optimizer_key(state: str, name: str) -> str:
    """Return the key of one kind of optimizer state, such as `exp_avg`, for a weight."""
    return f"optimizer/{state}/{name}"


def describe_file(path: Path) -> FileEntry:
    return FileEntry(size=path.stat().st_size, sha256=sha256(path))


def damage_of(path: Path, entry: FileEntry) -> str | None:
    """Say what is wrong with a file, if anything is."""
    if not path.is_file():
        return "is missing"
    is_intact = path.stat().st_size == entry.size and sha256(path) == entry.sha256
    return None if is_intact else "does not match its checksum"


def read_manifest(folder: Path) -> Manifest:
    """Return a checkpoint's manifest as it is stored. `Checkpoint` has it in today's form."""
    try:
        content = read_sealed_json(folder / MANIFEST)
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedCheckpoint.at(folder, f"cannot read {MANIFEST} ({error})") from error
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, but this moe-train reads up to "
            f"{FORMAT_VERSION}; upgrade moe-train"
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DamagedCheckpoint.at(folder, f"{place} in {MANIFEST}: {first['msg']}") from error
