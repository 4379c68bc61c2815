"""A run's saved learning dynamics. docs/file-formats.md describes the format."""

import json
import shutil
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from moe_train.checkpoint.manifest import FileEntry, FileName, TensorEntry, damage_of, describe_file
from moe_train.checkpoint.slices import SavedSlice, SliceReader, save_shards, tensor_entries
from moe_train.checkpoint.writer import saving
from moe_train.config.run_folder import RunFolder, step_folders
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import (
    naming_file,
    publish_folder,
    read_sealed_json,
    remove_folder,
    sealed_json,
)
from moe_train.models.moe.selected import selected_names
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


class DynamicsIndex(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    sources: list[str]
    pieces: dict[int, str]  # the text of each token id that occurs
    routers: dict[str, RouterInfo]  # by their keys under `routes/`
    stacks: dict[str, int]  # each stacked expert weight's name, and its layer
    selected: dict[int, list[int]] = {}  # by layer, the experts that are trained apart from those
    tensors: dict[str, TensorEntry] = {}
    files: dict[FileName, FileEntry] = {}


def dynamics_path(run: RunFolder, step: int) -> Path:
    return run.dynamics / f"step-{step:06d}"


def saved_dynamics(run: RunFolder) -> list[int]:
    """Return the steps that have dynamics, oldest first."""
    return list(step_folders(run.dynamics))


def write_dynamics(
    run: RunFolder, index: DynamicsIndex, shards: Mapping[str, Shard], ranks: Ranks
) -> None:
    """Save one step's dynamics. Every rank calls this, with the shards that it owns."""
    final = dynamics_path(run, index.step)
    draft = final.with_name(f".{final.name}.partial")

    @saving(final)
    def make_draft() -> None:
        remove_folder(draft)
        draft.mkdir(parents=True)

    @saving(final)
    def write_shards() -> list[SavedSlice]:
        return save_shards(draft / f"{ranks.rank:05d}.safetensors", shards)

    @saving(final)
    def publish(by_rank: list[list[SavedSlice]]) -> None:
        index.tensors = tensor_entries(chain.from_iterable(by_rank))
        index.files = {path.name: describe_file(path) for path in sorted(draft.iterdir())}
        text = sealed_json(json.loads(index.model_dump_json()))
        with naming_file(draft / _INDEX):
            (draft / _INDEX).write_text(text, encoding="utf-8")
        remove_folder(final)
        publish_folder(draft, final)

    try:
        ranks.on_first(make_draft)
        by_rank = ranks.on_each(write_shards)
        ranks.on_first(lambda: publish(by_rank))
    finally:
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)  # a full disk needs the room back


class Dynamics:
    """Reads one step's dynamics, as a mapping from keys to tensors."""

    def __init__(self, run: RunFolder, step: int) -> None:
        self._folder = dynamics_path(run, step)
        try:
            self.index = DynamicsIndex.model_validate(read_sealed_json(self._folder / _INDEX))
        except (OSError, ValueError) as error:
            raise self._damaged(f"cannot read {_INDEX}") from error
        if self.index.format_version > FORMAT_VERSION:
            raise UserError(f"{self._folder} is from a newer moe-train; upgrade this one")
        for name, entry in self.index.files.items():
            if damage := damage_of(self._folder / name, entry):
                raise self._damaged(f"{name} {damage}")
        self._slices = SliceReader(self._folder)

    def names(self, prefix: str) -> list[str]:
        """Return the keys under a prefix, without it."""
        keys = (key for key in self.index.tensors if key.startswith(prefix))
        return sorted(key.removeprefix(prefix) for key in keys)

    def get(self, key: str) -> Tensor | None:
        return self[key] if key in self.index.tensors else None

    def __contains__(self, key: str) -> bool:
        return key in self.index.tensors

    def __getitem__(self, key: str) -> Tensor:
        """Return a tensor. A stack of experts has the trained values of its selected ones."""
        tensor = self._slices.whole(key, self.index.tensors[key])
        layer = self.index.stacks.get(key.removeprefix("weights/"))
        rows_key, _ = selected_names(key)
        if layer in self.index.selected and rows_key in self:
            tensor[self.index.selected[layer]] = self[rows_key]
        return tensor

    def _damaged(self, damage: str) -> UserError:
        return UserError(f"{self._folder} is damaged: {damage}; delete that folder")
