"""A transformers model with fewer experts: its config, its tensors and its folder."""

import copy
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from moe_train.checkpoint.original import OF_A_PROCESSOR
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.config.tree import without
from moe_train.errors import UserError, first_that_holds
from moe_train.exporting.config_files import (
    restore_quantization,
    write_edited_config,
    write_tokenizer,
)
from moe_train.exporting.tensors import joined_within
from moe_train.loading.files.model_files import read_json
from moe_train.loading.tensor_rows import read_whole
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.hf.parts import expert_tables
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.routed_layer import RoutedLayer, block_number, block_numbers, moe_layers
from moe_train.tools.prune.quantized import QuantizedExperts

logger = logging.getLogger(__name__)

SHARD_BYTES = 2_000_000_000
_COUNT_KEYS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"


class _Cut(NamedTuple):
    """Where a tensor has an entry for each expert."""

    block: int
    axis: int


class SmallerModel:
    """Refuses at once what cannot be pruned, and writes the model once its experts are chosen."""

    def __init__(self, source: TransformersSource, keep: float, keeps_format: bool) -> None:
        """With `keeps_format`, quantised weights are written as they are, and not dequantised."""
        self._source = source
        if architecture_of(source.config).is_ours:
            raise UserError(f"{source.name} has no class in transformers to prune")
        source.check()
        layers = moe_layers(source.outline)
        if not layers:
            raise UserError(f"{source.name} is a dense model, and has no expert to prune")
        text_config = source.config.get_text_config()
        self.experts = layers[0].config.experts
        self.groups = first_size(text_config, "n_group", "num_expert_groups", otherwise=1)
        self.count = round(keep * self.experts / self.groups) * self.groups
        self._check_count(layers, keep)
        self._skeleton = source.build(self._smaller_config())
        self._cuts = self._find_cuts()
        self._quantized = QuantizedExperts(source, self._cuts) if keeps_format else None

    def _check_count(self, layers: list[RoutedLayer], keep: float) -> None:
        text_config = self._source.config.get_text_config()
        groups_per_token = first_size(text_config, "topk_group", otherwise=self.groups)
        within_reach = self.count // self.groups * groups_per_token
        top_k = layers[0].config.top_k
        routers = [router for layer in layers for router in layer.router_modules]
        leaves = f"--keep {keep:g} leaves {self.count} of {self.experts} experts"
        faults = {
            f"{leaves}; keep fewer": self.count == self.experts,
            f"{leaves}, and a token needs {top_k} to choose from; keep more": within_reach < top_k,
            f"{leaves}, and each of its {self.groups} groups needs two; keep more": (
                self.groups > 1 and self.count < 2 * self.groups
            ),
            f"{self._source.name} routes tokens by a table of expert numbers, and cannot be "
            "pruned": any(map(expert_tables, routers)),
        }
        if fault := first_that_holds(faults):
            raise UserError(fault)

    def _smaller_config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self._source.config)
        text_config = config.get_text_config()
        sub_configs = (getattr(text_config, key) for key in text_config.sub_configs)
        for section in (text_config, *filter(None, sub_configs)):
            for key in _COUNT_KEYS:
                if vars(section).get(key) == self.experts:
                    setattr(section, key, self.count)
        return config

    def _smaller_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the contents of config.json with the text model's new number of experts."""
        edited = dict(settings)
        for key, value in settings.items():
            if isinstance(value, dict) and not re.search("vision|audio|talker", key):
                edited[key] = self._smaller_settings(value)
            elif key in _COUNT_KEYS and value == self.experts:
                edited[key] = self.count
        return edited

    def _find_cuts(self) -> dict[str, _Cut]:
        """Return, by name, the tensors that the smaller config gives another shape."""
        whole = own_tensors(self._source.skeleton())
        cuts = {}
        are_proportional = True
        for name, smaller in own_tensors(self._skeleton).items():
            sizes = zip(whole[name].shape, smaller.shape, strict=True)
            for axis, (before, after) in enumerate(sizes):
                if before != after:
                    cuts[name] = _Cut(block_number(name), axis)
                    are_proportional &= before * self.count == after * self.experts
        cut_blocks = {cut.block for cut in cuts.values()}
        if not are_proportional or cut_blocks != set(block_numbers(self._source.outline)):
            raise UserError(
                f"{self._source.name} cannot be pruned: the shapes of its tensors do not follow "
                "from a number of experts in its config"
            )
        return cuts

    def write(self, folder: Path, kept: Mapping[int, Tensor]) -> None:
        """Write the model with the experts whose numbers `kept` has, by block."""
        files = self._source.model_files
        write_weights(folder, self._tensors(kept), SHARD_BYTES)
        config_path = files.find("config.json")
        assert config_path is not None
        settings = without(read_json(config_path), ("transformers_weights",))  # an old file's name
        write_edited_config(folder, self._smaller_settings(settings))
        if self._quantized:
            restore_quantization(folder, settings)
        for name in ("generation_config.json", *OF_A_PROCESSOR):
            if path := files.find(name):
                shutil.copyfile(path, folder / name)
        if self._skeleton.is_custom_code():
            custom_object_save(self._skeleton, folder)
        write_tokenizer(folder, self._source.tokenizer())

    def _tensors(self, kept: Mapping[int, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the cut tensors under the family's usual keys, and the others as they were."""
        source = self._source
        quantized = self._quantized
        others = (name for name in self._cuts if not (quantized and name in quantized.names))
        for _, names in groupby(others, key=joined_within):
            tensors = {name: self._cut_tensor(name, kept) for name in names}
            for key, tensor in revert_weight_conversion(self._skeleton, tensors).items():
                yield key, tensor.clone(memory_format=torch.contiguous_format)
        skipped = {key for name in self._cuts for key in source.conversions.keys_of(name)}
        skipped |= self._keys_to_leave_out()
        if quantized:
            for name in quantized.names:
                yield from quantized.cut(name, kept[self._cuts[name].block].tolist())
            yield from quantized.all_but(skipped)
            return
        for key in source.weights.stored:
            if key not in skipped:
                yield key, source.weights.read(key)

    def _cut_tensor(self, name: str, kept: Mapping[int, Tensor]) -> Tensor:
        block, axis = self._cuts[name]
        source = self._source
        whole = read_whole(source.decoded(name))
        if source.encoding(name):
            whole = whole.to(source.stored_dtype(name))
        by_expert = whole.unflatten(axis, (self.experts, -1))
        return by_expert.index_select(axis, kept[block]).flatten(axis, axis + 1)

    def _keys_to_leave_out(self) -> set[str]:
        """Return the keys of unused modules, such as an MTP head, whose experts would not fit."""
        unused = self._source.conversions.unused
        modules = {_module_of(key) for key in unused if "expert" in key and "talker" not in key}
        if modules:
            names = ", ".join(sorted(modules))
            logger.warning("leaving out %s: it has experts that no text reaches", names)
        return {key for key in unused if _module_of(key) in modules}


def _module_of(key: str) -> str:
    """Return the name of a tensor's block, or of its whole multi-token prediction head."""
    found = re.match(r"(.*\bmtp\w*|.*?\.\d+)\.", key)
    return found[1] if found else key
