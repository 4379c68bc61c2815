"""Builds models that have shapes but no memory, and gives them memory."""

import copy
import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from moe_train.arguments import type_checked
from moe_train.config.schema import Config
from moe_train.data.modality import modality_of
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import KERNELS, use_attention
from moe_train.models.initial_weights import initialize, whole_shards
from moe_train.models.mtp.heads import add_heads, head_counts
from moe_train.models.transformer.routed_lm import RoutedConfig

logger = logging.getLogger(__name__)

_VOCAB_MULTIPLE = 64  # a GPU's fast matmuls need aligned sizes, which GPT-2's 50,257 is not
_BYTES = 256  # a vocabulary with no more tokens is an alphabet, such as that of bits


@type_checked
def build_model(config: Config, vocab_size: int | None = None) -> PreTrainedModel:
    """Return a new model on the CPU. `vocab_size` defaults to `data.vocab_size`."""
    if modality_of(config.data).shapes_model:
        raise UserError("this model takes its shape from its data; use moe_train.train")
    if config.model.pretrained:
        raise UserError(
            "build_model makes a new model. Load a pretrained one with transformers: train_step "
            "takes that too"
        )
    if config.model.architecture:
        raise UserError(
            "build_model makes our own model. Build another architecture with transformers' "
            "from_config: train_step takes that too"
        )
    if config.model.mtp:
        raise UserError("only moe_train.train trains the heads of model.mtp; set it to 0")
    backbone = backbone_config(config, vocab_size or config.data.vocab_size)
    model = empty_model(backbone)
    if config.train.activation_checkpointing:
        checkpoint_activations(model)
    if config.model.attention in KERNELS:
        use_attention(model, config.model.attention)
    allocate(model, torch.device("cpu"))
    initialize(model, whole_shards(model.named_parameters()), config)
    return model


def backbone_config(config: Config, vocab_size: int, **changes: Any) -> RoutedConfig:
    """Return the config of our own model, as a run's settings describe it."""
    model = config.model
    is_text = vocab_size > _BYTES and modality_of(config.data).is_text
    settings = {
        "vocab_size": vocab_size,
        "vocab_multiple": _VOCAB_MULTIPLE if is_text else 1,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_size,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": config.data.seq_len,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "initializer_range": model.init_std,
        "attention_dropout": model.dropout,
        "tie_word_embeddings": model.tie_embeddings,
        "moe": model.moe.model_dump(),
        "paths": model.paths.model_dump(),
        "connections": model.connections.model_dump(include={"kind", "mixing", "mixer_size"}),
        "balance": config.balance.model_dump(),
        "objective": config.objective.model_kind,
        "attn_implementation": _first_attention(config) or "sdpa",
    }
    return RoutedConfig(**settings | changes)


def settings_of(backbone: PreTrainedConfig) -> dict[str, Any]:
    """Return a config's settings as config.json has them, where an infinity is spelt out."""
    settings: dict[str, Any] = json.loads(backbone.to_json_string())
    return settings


def backbone_from(settings: dict[str, Any]) -> PreTrainedConfig | None:
    """Return the config with those settings, or None if we and transformers lack its class."""
    name = settings.get("model_type")
    if name != RoutedConfig.model_type and name not in CONFIG_MAPPING:
        return None
    kind = RoutedConfig if name == RoutedConfig.model_type else CONFIG_MAPPING[name]
    return config_from(kind, settings)


def config_from(kind: type[PreTrainedConfig], settings: dict[str, Any]) -> PreTrainedConfig:
    # An implementation could name a kernel to fetch from the hub.
    settings = {k: v for k, v in settings.items() if not k.endswith("implementation")}
    return kind.from_dict(kind._decode_special_floats(settings))


def for_training(backbone: PreTrainedConfig, config: Config) -> PreTrainedConfig:
    """Return a copy of a config, with the run's attention kernel and dropout."""
    backbone = copy.deepcopy(backbone)
    for part in _text_parts(backbone):
        for key, value in part.to_dict().items():
            if isinstance(value, float) and re.search("dropout|pdrop", key):
                setattr(part, key, config.model.dropout)
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False  # the auxiliary losses are ours
    backbone._attn_implementation = _first_attention(config)
    return backbone


def warn_of_jitter(backbone: PreTrainedConfig) -> None:
    """Warn of router noise. It is left on, since PhiMoE, for one, has it outside training too."""
    for part in _text_parts(backbone):
        for key, value in part.to_dict().items():
            if isinstance(value, float) and value and re.search("jitter|layerdrop", key):
                logger.warning(
                    "the model's %s is %g, so its step depends on the parallelism", key, value
                )


def _text_parts(backbone: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return the text model's config, and any that it has inside."""
    text = backbone.get_text_config()
    return [text, *filter(None, (getattr(text, key) for key in text.sub_configs))]


def _first_attention(config: Config) -> str | None:
    """Return the attention to build with, or None for the model's. A kernel may follow it."""
    return config.model.attention if config.model.attention in ("sdpa", "eager") else None


def empty_model(config: PreTrainedConfig, trusted: bool = False) -> PreTrainedModel:
    """Return a model whose parameters have shapes but no memory. Its buffers are real.

    Only if it is `trusted` may the config name code from outside transformers.
    """
    with without_memory():
        model = architecture_of(config).build(trusted)
        if head_counts(config).total:
            add_heads(model)
    generation = model.generation_config
    # Not in the model's config, where a padding id would freeze that token's embedding.
    if generation.pad_token_id is None and generation.eos_token_id is not None:
        generation.pad_token_id = int(torch.tensor(generation.eos_token_id).flatten()[0])
    return model


def checkpoint_activations(model: PreTrainedModel) -> None:
    # The reentrant kind would cut the auxiliary losses off from the routers.
    model.activation_checkpointing_enable({"use_reentrant": False})


def cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Give an empty model's floating-point parameters a dtype. Its buffers keep theirs."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


@contextmanager
def without_memory(
    which: Callable[[nn.Module, nn.Parameter], bool] = lambda *_: True,
) -> Iterator[None]:
    """Move parameters to the meta device as they are made, and put the random state back."""

    def to_meta(module: nn.Module, _: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or not which(module, parameter):
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        torch.random.fork_rng([]),
        register_module_parameter_registration_hook(to_meta),
        _Unallocated(),
    ):
        yield


class _Unallocated(TorchFunctionMode):
    """Linux refuses even to reserve a very large `torch.empty`, and `torch.zeros` takes seconds.

    Parameters start as one of those. Smaller ones are left alone, since they may be buffers.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if math.prod(shape) >= 2**60:  # its bytes would overflow torch's count of them
                raise UserError(f"no tensor can have the shape {list(shape)}; lower those sizes")
            if math.prod(shape) >= 2**28:
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that a saved model has, by name. A tied weight counts once."""
    names = {name for name, _ in [*model.named_parameters(), *model.named_buffers()]}
    state = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if name in names}


def allocate(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = None,
    shard: Callable[[Tensor], None] | None = None,
    zeroed: bool = True,
) -> None:
    """Give the parameters zeroed memory in place, so that tied ones stay tied.

    Quantised ones ignore `dtype`. `shard` gets each before the next has any memory. Memory
    that is not `zeroed` costs a CPU nothing until it is written.
    """
    make = torch.zeros_like if zeroed else torch.empty_like
    for parameter in model.parameters():
        memory = make(
            parameter, device=device, dtype=dtype if parameter.is_floating_point() else None
        )
        torch.utils.swap_tensors(parameter, nn.Parameter(memory, parameter.requires_grad))
        if shard:
            shard(parameter)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
