"""`model.architecture`: the config of a transformers model that a run trains from scratch."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from moe_train.config.imposed import Imposed, fixed_by
from moe_train.config.model import ModelConfig
from moe_train.config.routing import BalanceConfig
from moe_train.config.schema import Config
from moe_train.config.tree import flatten, merge, without
from moe_train.errors import UserError, first_line
from moe_train.files import user_path
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.models.builder import (
    backbone_from,
    config_from,
    empty_model,
    for_training,
    settings_of,
)
from moe_train.models.counts import flops_per_token
from moe_train.models.hf.families import SAME_MODEL_AS, facts_of
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.resizing import Settings, completed_sizes, resized, without_multipliers
from moe_train.models.hf.sizes import sizes_of
from moe_train.models.hf.wrappers import is_text_only, mark_text_only
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.mtp.heads import HeadCounts, set_head_counts
from moe_train.models.rope import longest_sequence

# These describe a published model's files, and not its architecture.
_OF_ITS_FILES = "architectures", "auto_map", "quantization_config", "dtype", "torch_dtype"
_FOUND = "moe.router", "moe.layers"  # sizes that follow from the family, and cannot be set
_SET_BY_OUR_KEYS = {
    "dropout|pdrop": "model.dropout",
    "^initializer_range$": "model.init_std",
    "^(router_(aux|z)_loss_coef|output_router_logits)$": "balance.load or balance.z",
}


def architecture_backbone(
    config: Config, vocabulary: int, bos: int | None = None, eos: int | None = 0
) -> PreTrainedConfig:
    """Return the architecture's config, with the run's sizes, overrides and vocabulary.

    N-gram tables cannot be built without an end token, so 0 stands in until there is a tokenizer.
    """
    model = config.model
    with _blaming(f"read the config of {model.architecture}", "Correct that in its file"):
        stated = _stated_config(model)
    with _blaming_sizes(model):
        settings = settings_of(stated)
        text = _text_settings(settings, stated)
        _check_overrides(model, stated.get_text_config())
        text |= merge(text, model.overrides) | {"eos_token_id": eos}
        current = _sizes_of(json.dumps(settings)) | {"vocabulary": text["vocab_size"]}
        wanted = _wanted_sizes(config, current) | {"vocabulary": vocabulary}
        sizes = completed_sizes(current, wanted)
        new = resized(text, current, sizes)
        if config.size.is_set:  # whose first weights and rates are for a model without them
            new = without_multipliers(new, sizes["head_size"])
        new["initializer_range"] = model.init_std
        # A padding id would freeze that token's embedding.
        pad = (eos or 0) if facts_of(stated).needs_padding_id else None
        ids = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}
        text.clear()
        text |= merge(new | ids, model.overrides)
        if text is not settings:
            _fit_wrapper(settings, text, current["hidden_size"])
        backbone = config_from(type(stated), settings)
        if (longest_sequence(backbone) or config.data.seq_len) < config.data.seq_len:
            backbone.get_text_config().max_position_embeddings = config.data.seq_len
    return for_training(backbone, config)


def architecture_settings(config: Config, vocabulary: int) -> Imposed:
    """Return the keys that the architecture decides for a new run, and its defaults."""
    backbone = architecture_backbone(config, vocabulary)
    with _blaming_sizes(config.model):
        outline = _outline(backbone)
    sizes = flatten({"moe.experts": 0} | sizes_of(outline), "model.")
    defaults = _embedding_defaults(outline, config) | balance_defaults(outline, config)
    defaults["model.moe.shared_experts"] = 0  # it keeps its family's, and not a preset's
    if config.size.flops:
        set_head_counts(backbone, HeadCounts(config.model.mtp))
        trained = _outline(backbone) if config.model.mtp else outline
        defaults["size.token_flops"] = flops_per_token(trained, config.data.seq_len)
    return Imposed(fixed_by(str(config.model.architecture), sizes), defaults)


def _embedding_defaults(outline: PreTrainedModel, config: Config) -> dict[str, Any]:
    """Return the recipe's first size and rate for an embedding whose output the family scales."""
    scale = float(getattr(outline.get_input_embeddings(), "embed_scale", 1))
    if scale == 1 or not config.size.is_set:
        return {}
    factors = {"model.init_scale": config.model.init_scale, "optim.lr_scale": config.optim.lr_scale}
    return {
        f"{key}.embedding": by_component.get("embedding", 1) / scale
        for key, by_component in factors.items()
    }


def balance_defaults(outline: PreTrainedModel, config: Config) -> dict[str, Any]:
    """Return the usual losses in place of a preset's selection bias, if the routers have none."""
    routers = [router for layer in moe_layers(outline) for router in layer.routers]
    if not config.balance.bias_rate or all(router.has_bias for router in routers):
        return {}
    usual = BalanceConfig().model_dump(include={"load", "z", "bias_rule"})
    return flatten(usual, "balance.")


def is_model_type(name: str) -> bool:
    """Return whether it names a family, which wins over a folder such as the run's own."""
    return name in CONFIG_MAPPING


def _blaming_sizes(model: ModelConfig) -> AbstractContextManager[None]:
    remedy = "Set the keys of its config that this names in model.overrides"
    return _blaming(f"build {model.architecture} with these sizes", remedy)


@contextmanager
def _blaming(attempt: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the family's own checks and code share no narrower base class
        inner = error.__cause__  # which a config's failed check has its reason in
        cause = first_line(inner if isinstance(inner, Exception) else error).rstrip(".")
        if isinstance(error, KeyError):  # whose message is only the key
            cause = f"it does not know {cause}"
        raise UserError(f"transformers cannot {attempt}: {cause}. {remedy}") from error


def _stated_config(model: ModelConfig) -> PreTrainedConfig:
    """Return the config as it is published. A multimodal model gives its text model's."""
    name = str(model.architecture)
    settings = without(_read_settings(name, model.revision), _OF_ITS_FILES)
    model_type = settings.get("model_type")
    config = None
    if isinstance(model_type, str):
        config = backbone_from(settings | {"model_type": SAME_MODEL_AS.get(model_type, model_type)})
    if config is None or config.model_type not in CONFIG_MAPPING:
        raise UserError(
            f"model.architecture needs a family of transformers' own, but the model_type of {name} "
            f"is {model_type}"
        )
    if reason := facts_of(config).refusal:
        raise UserError(f"{name} cannot be trained: {reason}")
    if type(config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config.get_text_config()
    mark_text_only(config)
    if not (is_text_only(config) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UserError(f"{name} is not a causal LM, so model.architecture cannot take it")
    return config


def _read_settings(name: str, revision: str | None) -> Settings:
    if is_model_type(name):
        return {"model_type": name}
    path = user_path(name)
    if path.is_file():
        return read_json(path)
    if not path.is_dir() and path.suffix == ".json":
        raise UserError(f"model.architecture is {name}, but there is no such file")
    if not path.is_dir() and "/" not in name and (close := get_close_matches(name, CONFIG_MAPPING)):
        raise UserError(
            f"model.architecture is {name}, which is no file, folder or model_type; did you mean "
            f"{' or '.join(close)}? Write a hub id as OWNER/NAME"
        )
    found = ModelFiles(str(path) if path.is_dir() else name, revision).find("config.json")
    if found is None:
        raise UserError(f"model.architecture is {name}, which has no config.json")
    return read_json(found)


def _text_settings(settings: Settings, config: PreTrainedConfig) -> Settings:
    """Return the part of a config's settings that is its text model's, and not a copy of it."""
    text = config.get_text_config()
    for key in config.sub_configs if text is not config else ():
        part = getattr(config, key)
        if part is not None and part.get_text_config() is text:
            return _text_settings(settings[key], part)
    return settings


def _fit_wrapper(wrapper: Settings, text: Settings, earlier_width: int) -> None:
    """Have a multimodal config agree with its text model's, whose width its towers put out."""
    for key, value in wrapper.items():
        if key in ("bos_token_id", "eos_token_id", "tie_word_embeddings"):
            wrapper[key] = text[key]
        elif re.search("^out(put)?_(hidden_size|dim)$", key) and value == earlier_width:
            wrapper[key] = text["hidden_size"]
        elif isinstance(value, dict) and value is not text:
            _fit_wrapper(value, text, earlier_width)


def _check_overrides(model: ModelConfig, text: PreTrainedConfig) -> None:
    """Refuse a key that transformers would store and never read."""
    for key in model.overrides:
        if re.search("^vocab_size$|_token_id$", key):
            raise UserError(f"model.overrides.{key} follows from the tokenizer; leave it out")
        for pattern, ours in _SET_BY_OUR_KEYS.items():
            if re.search(pattern, key):
                raise UserError(f"model.overrides.{key} would have no effect; set {ours} instead")
        if key not in vars(text) and key not in dir(text):
            raise UserError(
                f"model.overrides has {key}, but the config of {model.architecture} has only "
                f"{', '.join(sorted(text.to_diff_dict()))}"
            )


def _wanted_sizes(config: Config, current: dict[str, Any]) -> dict[str, Any]:
    given = flatten(config.model.given())
    if config.size.is_set:  # whose embedding starts too large to be the output matrix too
        given.setdefault("tie_embeddings", False)
    if given.get("moe.experts") == 0 and "moe.experts" in current:
        raise UserError(
            f"model.moe.experts is 0, but {config.model.architecture} is an MoE; for a dense "
            "model, name a dense architecture"
        )
    usual_theta = ModelConfig.model_fields["rope_theta"].default  # which a saved config has anyway
    if "rope_theta" not in current and config.model.rope_theta != usual_theta:
        raise UserError(
            f"{config.model.architecture} has no single RoPE base for model.rope_theta to set; if "
            "it has one for each kind of layer, set them in model.overrides.rope_parameters"
        )
    return {key: given[key] for key in current if key in given and key not in _FOUND}


@lru_cache
def _sizes_of(settings: str) -> dict[str, Any]:
    """Return the sizes of the model with that config.json. A run asks several times."""
    config = backbone_from(json.loads(settings))
    assert config is not None
    return sizes_of(_outline(config))


def _outline(backbone: PreTrainedConfig) -> PreTrainedModel:
    model = empty_model(copy.deepcopy(backbone))
    adopt_layers(model)
    return model
