"""A transformers model with fewer experts: its config, its tensors and its folder."""

import copy
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from moe_train.checkpoint.original import OF_A_PROCESSOR
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.errors import UserError, first_that_holds
from moe_train.exporting.config_files import write_edited_config, write_tokenizer
from moe_train.exporting.tensors import joined_within
from moe_train.loading.files.model_files import read_json
from moe_train.loading.saved_model import SavedFiles
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.routed_layer import block_numbers, moe_layers

logger = logging.getLogger(__name__)

_COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_SHARD_BYTES = 2_000_000_000


class Smaller:
    def __init__(self, saved: SavedFiles, keep: float) -> None:
        """It refuses what cannot be pruned, before any text has been read."""
        self._saved, self._files = saved, saved.files
        if architecture_of(saved.files.config).is_ours:
            raise UserError(f"{saved.name} has no class in transformers to prune")
        observe_layers(whole := saved.skeleton())
        if not (layers := moe_layers(whole)):
            raise UserError(f"{saved.name} is a dense model, and has no expert to prune")
        text, self.experts = whole.config.get_text_config(), layers[0].config.experts
        self.groups = first_size(text, "n_group", "num_expert_groups", otherwise=1)
        self.count = round(keep * self.experts / self.groups) * self.groups
        reached = self.count // self.groups * first_size(text, "topk_group", otherwise=self.groups)
        top_k, kept = (
            layers[0].config.top_k,
            f"--keep {keep:g} leaves {self.count} of {self.experts}",
        )
        names = (
            name
            for own in layers
            for m in own.router_modules
            for name, b in m.named_buffers()
            if not b.is_floating_point()
        )
        faults = {
            f"{kept} experts; keep fewer": self.count == self.experts,
            f"{kept} experts, and a token needs {top_k} to choose from; keep more": reached < top_k,
            f"{kept} experts, and each of its {self.groups} groups needs two; keep more": (
                self.groups > 1 and self.count < 2 * self.groups
            ),
            f"{saved.name} routes tokens by a table of expert numbers, and cannot be pruned": any(
                names
            ),
        }
        if fault := first_that_holds(faults):
            raise UserError(fault)
        config = copy.deepcopy(self._files.config)
        self._settings = self._fewer(read_json(self._files.files.find("config.json") or Path()))
        for part in _parts_of(config.get_text_config()):
            for key in _COUNTS:
                if vars(part).get(key) == self.experts:
                    setattr(part, key, self.count)
        self._target = empty_model(config, trusted=self._files.trusted)
        self._axes = dict(self._cut_axes(own_tensors(self._files.skeleton), block_numbers(whole)))

    def _fewer(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._fewer(value)
            if isinstance(value, dict) and not re.search("vision|audio|talker", key)
            else self.count
            if key in _COUNTS and value == self.experts
            else value
            for key, value in settings.items()
        }

    def _cut_axes(
        self, whole: Mapping[str, Tensor], blocks: list[int]
    ) -> Iterator[tuple[str, tuple[int, int]]]:
        """For each tensor that has an entry for each expert: its block, and that dimension."""
        cut = set()
        for name, smaller in own_tensors(self._target).items():
            for axis, (before, now) in enumerate(
                zip(whole[name].shape, smaller.shape, strict=True)
            ):
                if before != now:
                    is_even = before * self.count == now * self.experts
                    block = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else -1
                    cut.add(block if is_even else -1)
                    yield name, (block, axis)
        if cut != set(blocks):
            raise UserError(
                f"{self._saved.name} cannot be pruned: the shapes of its tensors do not follow "
                "from a number of experts in its config"
            )

    def write(self, folder: Path, kept: Mapping[int, Tensor]) -> None:
        """`kept` has the experts' numbers, by block."""
        files = self._files
        write_weights(folder, self._tensors(kept), _SHARD_BYTES)
        write_edited_config(folder, self._settings)
        for name in ("generation_config.json", *OF_A_PROCESSOR):
            if path := files.files.find(name):
                shutil.copyfile(path, folder / name)
        if self._target.is_custom_code():
            custom_object_save(self._target, folder)
        write_tokenizer(folder, self._saved.tokenizer())

    def _tensors(self, kept: Mapping[int, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Under the keys that they had, but for the experts', which get the family's usual ones."""
        files, replaced = self._files, set()
        for _, names in groupby(self._axes, key=joined_within):
            tensors = {}
            for name in names:
                block, axis = self._axes[name]
                by_expert = files.tensor(name).unflatten(axis, (self.experts, -1))
                tensors[name] = by_expert.index_select(axis, kept[block]).flatten(axis, axis + 1)
                replaced.update(files.conversions.keys_of(name))
            for key, tensor in revert_weight_conversion(self._target, tensors).items():
                yield key, tensor.clone(memory_format=torch.contiguous_format)
        # Such as a multi-token prediction head, whose experts would no longer fit the config.
        unused = files.conversions.unused
        parts = {_part_of(key) for key in unused if "expert" in key and "talker" not in key}
        if parts:
            logger.warning(
                "leaving out %s: it has experts that no text reaches", ", ".join(sorted(parts))
            )
        left_out = {key for key in unused if _part_of(key) in parts}
        for key in files.weights.stored:
            if key not in replaced and key not in left_out:
                yield key, files.weights.read(key)


def _parts_of(config: Any) -> list[Any]:
    return [config, *filter(None, (getattr(config, key) for key in config.sub_configs))]


def _part_of(key: str) -> str:
    """Its block, or all of a multi-token prediction head."""
    found = re.match(r"(.*\bmtp\w*|.*?\.\d+)\.", key)
    return found[1] if found else key
