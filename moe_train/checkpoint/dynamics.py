"""A run's saved learning dynamics. docs/run-folder.md describes the format."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from moe_train.checkpoint.catalog import numbered_steps
from moe_train.checkpoint.manifest import FileEntry, FileName, TensorEntry, damage_of, describe_file
from moe_train.checkpoint.slices import SliceReader, save_shards, tensor_entries
from moe_train.checkpoint.writer import saving
from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import (
    naming_file,
    publish_folder,
    read_sealed_json,
    remove_folder,
    sealed_json,
)
from moe_train.records import Shard

FORMAT_VERSION = 1
_INDEX = "index.json"


class RouterInfo(BaseModel):
    layer: int
    group: str | None  # the name of an expert group
    first: int = 0  # of its experts, among the layer's
    experts: int
    paths: list[str] | None = None  # for a path router, what its numbers stand for

    @property
    def name(self) -> str:
        return "paths" if self.paths else self.group or "experts"


class Index(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    sources: list[str]
    pieces: dict[int, str]  # the text of each token id that occurs
    routers: dict[str, RouterInfo]  # by their keys under `routes/`
    stacks: dict[str, int]  # each stacked expert weight's name, and its layer
    tensors: dict[str, TensorEntry] = {}
    files: dict[FileName, FileEntry] = {}


def dynamics_path(run: RunFolder, step: int) -> Path:
    return run.dynamics / f"step-{step:06d}"


def saved_dynamics(run: RunFolder) -> list[int]:
    return numbered_steps(run.dynamics)


def write_dynamics(run: RunFolder, index: Index, shards: Mapping[str, Shard], ranks: Ranks) -> None:
    """Call it on every rank, with the shards that the rank owns."""
    final = dynamics_path(run, index.step)
    draft = final.with_name(f".{final.name}.partial")

    @saving(final)
    def begin() -> None:
        remove_folder(draft)
        draft.mkdir(parents=True)

    @saving(final)
    def finish() -> None:
        index.tensors = tensor_entries(part for parts in stored for part in parts)
        index.files = {path.name: describe_file(path) for path in sorted(draft.iterdir())}
        text = sealed_json(json.loads(index.model_dump_json()))
        with naming_file(draft / _INDEX):
            (draft / _INDEX).write_text(text, encoding="utf-8")
        remove_folder(final)
        publish_folder(draft, final)

    path = draft / f"{ranks.rank:05d}.safetensors"
    try:
        ranks.on_first(begin)
        stored = ranks.on_each(saving(final)(lambda: save_shards(path, shards)))
        ranks.on_first(finish)
    finally:
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)  # a full disk needs the room back


class Dynamics:
    def __init__(self, run: RunFolder, step: int) -> None:
        self._folder = dynamics_path(run, step)
        try:
            self.index = Index.model_validate(read_sealed_json(self._folder / _INDEX))
        except (OSError, ValueError) as error:
            raise self._damaged(f"cannot read {_INDEX}") from error
        if self.index.format_version > FORMAT_VERSION:
            raise UserError(f"{self._folder} is from a newer moe-train; upgrade this one")
        for name, entry in self.index.files.items():
            if damage := damage_of(self._folder / name, entry):
                raise self._damaged(f"{name} {damage}")
        self._slices = SliceReader(self._folder)

    def _damaged(self, damage: str) -> UserError:
        return UserError(f"{self._folder} is damaged: {damage}; delete that folder")

    def names(self, prefix: str) -> list[str]:
        """Of the tensors under a prefix, without it."""
        return sorted(k.removeprefix(prefix) for k in self.index.tensors if k.startswith(prefix))

    def get(self, key: str) -> Tensor | None:
        return self[key] if key in self.index.tensors else None

    def __contains__(self, key: str) -> bool:
        return key in self.index.tensors

    def __getitem__(self, key: str) -> Tensor:
        return self._slices.whole(key, self.index.tensors[key])
