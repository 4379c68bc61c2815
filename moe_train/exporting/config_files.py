"""The model's config and the tokenizer's files, spelt so that transformers 4.57 reads them too.

It takes a default for a key that it cannot find, without a word. vLLM and llama.cpp's converter
read these files through whichever transformers they pin.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import custom_object_save

from moe_train.config.tree import without
from moe_train.data.tokenizer import with_start
from moe_train.loading.original import Original
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.wrappers import is_text_only
from moe_train.models.mtp.heads import declare_heads, head_counts
from moe_train.models.rope import rope_theta

_ALIGNMENT = 8  # grouped_mm needs rows of whole 16 bytes, and a model may be loaded in 16 bits
# Of the families whose layers differ in their rotary positions, those that 4.57 has.
_ROPE_BY_LAYER = ("gemma3_text", "olmo3")
_PARTS = ("text_config", "thinker_config")  # of a multimodal model's settings
_OF_THE_FILES = ("quantization_config", "transformers_weights")


def write_configs(
    folder: Path,
    model: PreTrainedModel,
    generation: GenerationConfig,
    dtype: torch.dtype,
    original: Original | None = None,
) -> None:
    """Write `config.json` and `generation_config.json`.

    A multimodal model keeps its original `config.json`, which is the one that runtimes know.
    """
    of_heads = declare_heads(model.config) if head_counts(model.config).total else {}
    if original and is_text_only(model.config):
        settings = _with_dtype(_read(original.file("config.json")), dtype)
        settings["architectures"] = [type(model).__name__]
        _update_positions(_text_settings(settings), model.config.get_text_config())
        _text_settings(settings).update(of_heads)
    else:
        settings = _saved_settings(folder, model, dtype)
    if needs_eager_experts(model):
        settings["experts_implementation"] = "eager"
    _write(folder / "config.json", settings)
    generation.to_json_file(folder / "generation_config.json")


def restore_quantization(folder: Path, published: dict[str, Any]) -> None:
    """Give a written `config.json` what a published one says of its files, in the same places."""

    def restore(settings: dict[str, Any], stated: dict[str, Any]) -> None:
        settings |= {key: stated[key] for key in _OF_THE_FILES if key in stated}
        for part in _PARTS:
            if settings.get(part) and stated.get(part):
                restore(settings[part], stated[part])

    settings = _read(folder / "config.json")
    restore(settings, published)
    _write(folder / "config.json", settings)


def write_edited_config(folder: Path, settings: dict[str, Any]) -> None:
    """Write a pretrained model's `config.json`, for weights that are no longer quantised."""
    _write(folder / "config.json", _with_dtype(settings, None))


def _saved_settings(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> dict[str, Any]:
    config = model.config
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    if model.is_custom_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    settings = _read(folder / "config.json")
    if not (model.is_custom_code() or architecture_of(config).is_ours):
        settings |= _other_spellings(config, settings) | _rope_keys(config)
    return settings


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a multimodal model's settings that is its text model's."""
    for key in ("thinker_config", "text_config"):
        settings = settings.get(key) or settings
    return settings


def _update_positions(settings: dict[str, Any], text: PreTrainedConfig) -> None:
    """Bring a text model's settings up to the trained one's sizes and RoPE base."""
    for key in ("vocab_size", "vocab_size_per_layer_input"):  # which new tokens may have raised
        if size := getattr(text, key, None):
            settings[key] = size
    if longest := getattr(text, "max_position_embeddings", None):
        settings["max_position_embeddings"] = longest
    if theta := rope_theta(text):
        rope = settings.get("rope_parameters")  # older files have the base beside that key
        (rope or settings)["rope_theta"] = theta
        if "rope_theta" in settings:
            settings["rope_theta"] = theta


def _with_dtype(settings: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """Return settings that say nothing of their old files, with another dtype if one is given."""
    settings |= {key: _with_dtype(settings[key], dtype) for key in _PARTS if settings.get(key)}
    settings = without(settings, _OF_THE_FILES)
    names = {"dtype", *({"torch_dtype"} & settings.keys())} if dtype else set()
    return settings | dict.fromkeys(names, str(dtype).removeprefix("torch."))


def needs_eager_experts(model: PreTrainedModel) -> bool:
    """Return whether the experts' widths would crash grouped_mm, transformers' default."""
    stacks = (p for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3)
    uneven = any(size % _ALIGNMENT for stack in stacks for size in stack.shape[1:])
    return uneven and not architecture_of(model.config).is_ours


def _other_spellings(config: PreTrainedConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the keys' aliases: transformers 5 does not always save the name that 4.57 reads."""
    return {alias: settings[key] for alias, key in config.attribute_map.items() if key in settings}


def _rope_keys(config: PreTrainedConfig) -> dict[str, Any]:
    """Return `rope_parameters` as the separate keys that it replaced."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    keys = {}
    if config.model_type == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if config.model_type in _ROPE_BY_LAYER:
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return {}
    keys |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else rope}


def write_tokenizer(
    folder: Path, tokenizer: PreTrainedTokenizerBase, original: Original | None = None
) -> None:
    """Write the tokenizer's files, and those of the pretrained model's processor."""
    for path in original.processor_files() if original else ():
        overrules_template = path.name == "chat_template.json" and tokenizer.chat_template
        if not overrules_template:
            shutil.copyfile(path, folder / path.name)
    try:
        with_start(tokenizer).save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:  # which is how tokenizers reports a failed write
            raise
        raise OSError(str(error)) from error
    path = folder / "tokenizer_config.json"
    settings = _read(path)
    if isinstance(settings.get("extra_special_tokens"), list):  # 4.57 takes only a mapping there
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if (folder / "tokenizer.json").exists() and "auto_map" not in settings:
        # The class that takes tokenizer.json as it is. 4.57's others redo its start token.
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": tokenizer.model_input_names,
            "padding_side": tokenizer.padding_side,
        }
        if _read(folder / "tokenizer.json")["model"].get("merges") == []:
            # llama.cpp refuses a BPE without merges. Its converter alone reads this one, which
            # never applies.
            end = tokenizer.eos_token
            (folder / "merges.txt").write_text(f"{end} {end}\n", encoding="utf-8")
    _write(path, settings)


def _read(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(path.read_bytes())
    return settings


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
