"""The keys that MTP heads have in a transformers model's files."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_train.models.moe.routed_layer import block_number
from moe_train.models.mtp.heads import HEADS, depth_of, heads_of, refusal

# Qwen's files have these parts of the first head beside its block, and not in it.
_BESIDE_THE_BLOCK = {
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "hyper_connection_mixer": "hyper_connection_mixer",
}
_IN_THE_BLOCK = "mtp_block."


def keys_of_heads(model: PreTrainedModel, unused: Iterable[str]) -> list[str]:
    """Return those of the keys that the main model has no use for which look like a head's."""
    blocks = model.config.get_text_config().num_hidden_layers

    def is_after_the_blocks(key: str) -> bool:
        found = re.match(r"(model\.)?(language_model\.)?layers\.(\d+)\.", key)
        return bool(found and int(found[3]) >= blocks)

    return [key for key in unused if "mtp" in key or is_after_the_blocks(key)]


class Match(NamedTuple):
    """What a key in the files is loaded as."""

    name: str  # in a model with heads, which need not have such a tensor
    converter: Any  # None for a tensor that is stored as it is
    pattern: str | None  # of the converter's, that the key has matched


class HeadKeys:
    """Goes between the names of a model's heads and their keys, by the rules of `MtpModel`."""

    def __init__(self, model: PreTrainedModel, as_text_model: bool = False) -> None:
        """With `as_text_model`, it also reads what only the class of the text model alone can.

        A multimodal class, for one, does not stack a head's experts.
        """
        heads = heads_of(model)
        assert heads is not None
        self._model = model
        self._first_number = heads.first_number
        rules = heads.mtp_model.get_weight_conversions(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        if as_text_model:
            rules = [*get_model_conversion_mapping(model.get_decoder()), *rules]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def match(self, key: str) -> Match:
        renamed = loading.apply_renamings(key, self._renamings)
        for converter in self._converters:
            converted, pattern = loading.apply_converters(renamed, [converter])
            if pattern is not None:
                return Match(self._name_in_model(converted), converter, pattern)
        return Match(self._name_in_model(renamed), None, None)

    def _name_in_model(self, name_in_mtp_model: str) -> str:
        found = re.match(r"layers\.(\d+)(\..*)", name_in_mtp_model)
        if found is None:
            return f"{HEADS}.{name_in_mtp_model}"
        return f"{HEADS}.layers.{self._first_number + int(found[1])}{found[2]}"

    def with_new_keys(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return some tensors of one head under keys that transformers loads, or refuse the model.

        If it can, it lays them out as the family's published files do.
        """
        first_name = next(iter(tensors))
        if first_name.startswith(f"{HEADS}.shared_post_norm."):
            return {"model.mtp.chain_norm.weight": tensors[first_name]}
        head = _head_prefix(self._model, depth_of(first_name, self._model.config))
        outside = {}
        inside = {}
        for name, tensor in tensors.items():
            part = name.split(".", 3)[3]
            if part.startswith(_IN_THE_BLOCK):
                inside[part.removeprefix(_IN_THE_BLOCK)] = tensor
            else:
                outside[_key_outside_block(head, part)] = tensor
        for block in (_as_a_block(self._model, inside), inside):
            by_key = outside | {head + key: tensor for key, tensor in block.items()}
            if all(self.match(key).name in tensors for key in by_key):
                return by_key
        raise refusal(self._model, f"transformers would not find {first_name} in an export")


def _head_prefix(model: PreTrainedModel, depth: int) -> str:
    """Return how a head's keys begin, judging by those that the class ignores when it loads."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    text = model.config.get_text_config()
    for prefix in (f"mtp.layers.{depth}.", f"model.mtp.layers.{depth}."):
        if any(re.search(pattern, prefix) for pattern in patterns):
            return prefix
    names_a_block = any(re.search(r"layers\\\.\d", pattern) for pattern in patterns)
    if names_a_block or "num_mtp_layers" in text.attribute_map:  # as in DeepSeek's files
        return f"model.layers.{text.num_hidden_layers + depth}."
    return f"mtp.layers.{depth}."


def _key_outside_block(head: str, part: str) -> str:
    module, _, rest = part.partition(".")
    if head == "mtp.layers.0.":
        return f"mtp.{_BESIDE_THE_BLOCK[module]}.{rest}"
    if head.startswith("model.layers.") and module == "post_norm":
        return f"{head}shared_head.norm.{rest}"
    return head + part


def _as_a_block(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors, which are named from within a block, as the main model's blocks are."""
    blocks = model.get_decoder().layers
    path = next(name for name, module in model.named_modules() if module is blocks)
    named = {f"{path}.0.{name}": tensor for name, tensor in tensors.items()}
    reverted = loading.revert_weight_conversion(model, named)
    return {key.partition(".0.")[2]: tensor for key, tensor in reverted.items()}


def pattern_to_add(model: PreTrainedModel, keys: Collection[str]) -> str | None:
    """Return the pattern that transformers needs to find heads under these keys, if it lacks one.

    It takes a head's keys to be those that the class ignores when it loads. Some classes ignore
    none, and others only those at the depth of their published model.
    """
    known = model._keys_to_ignore_on_load_unexpected or ()
    missed = [key for key in keys if not any(re.search(pattern, key) for pattern in known)]
    if not missed:
        return None
    if "mtp" in missed[0]:
        return "mtp"
    numbers = sorted({block_number(key) for key in keys})
    return f"layers[.]({'|'.join(map(str, numbers))})[.]"
