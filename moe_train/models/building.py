"""Builds a model from the config, with initial weights that depend on the seed alone."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding
from transformers.utils import is_flash_attn_2_available

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.moe_layer import MoELayer
from moe_train.models.routed_lm import RoutedConfig, RoutedForCausalLM
from moe_train.records import Shard
from moe_train.routing.router import Router
from moe_train.seeds import derive_seed

# Each block of this many elements has its own seed, so a rank can draw its part of a tensor alone.
_SEEDED_BLOCK = 2**18


def build_model(config: Config, vocab_size: int | None = None) -> RoutedForCausalLM:
    """A new model on the CPU. `vocab_size` defaults to `data.vocab_size`."""
    backbone = backbone_config(config, vocab_size or config.data.vocab_size)
    model = empty_model(backbone, config.train.activation_checkpointing)
    allocate(model, torch.device("cpu"))
    initialize(model, whole_shards(model.named_parameters()), config)
    return model


def backbone_config(
    config: Config, vocab_size: int, boundary_ids: tuple[int, int] | None = None
) -> RoutedConfig:
    model = config.model
    start_id, end_id = boundary_ids or (None, None)
    return RoutedConfig(
        vocab_size=vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.mlp_size,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_size,
        max_position_embeddings=config.data.seq_len,
        rope_parameters={"rope_type": "default", "rope_theta": model.rope_theta},
        initializer_range=model.init_std,
        attention_dropout=model.dropout,
        tie_word_embeddings=model.tie_embeddings,
        bos_token_id=start_id,
        eos_token_id=end_id,
        moe=model.moe.model_dump(),
        paths=model.paths.model_dump(),
        attn_implementation=_attention(config),
    )


def _attention(config: Config) -> str:
    wanted, train = config.model.attention, config.train
    sixteen_bit = train.precision in ("bf16", "fp16") and not train.fp32_warmup_steps
    possible = sixteen_bit and is_flash_attn_2_available()
    if wanted == "flash_attention_2" and not possible:
        raise UserError(
            "model.attention=flash_attention_2 needs a GPU, bf16 or fp16 with no fp32 warm-up, "
            "and flash-attn: pip install '.[flash]'"
        )
    return wanted if wanted != "auto" else "flash_attention_2" if possible else "sdpa"


def empty_model(config: RoutedConfig, activation_checkpointing: bool = False) -> RoutedForCausalLM:
    """A model whose parameters have shapes but no memory, and whose controller state is zeros."""
    with torch.device("meta"):
        model = RoutedForCausalLM(config)
    model.model.rotary_emb = Qwen3RotaryEmbedding(config)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    # In the model's config, a padding id would freeze that token's embedding.
    model.generation_config = GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.eos_token_id,
    )
    if activation_checkpointing:
        # The reentrant kind would cut the balance losses off from the routers.
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model


def allocate(
    model: nn.Module, device: torch.device, shard: Callable[[Tensor], None] | None = None
) -> None:
    """Give the parameters zeroed memory in place, so that tied ones stay tied.

    `shard` gets each parameter before the next one has any memory.
    """
    for parameter in model.parameters():
        memory = torch.zeros_like(parameter, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(memory, parameter.requires_grad))
        if shard:
            shard(parameter)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def whole_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Shard]:
    for name, tensor in tensors:
        yield Shard(name, tuple(tensor.shape), 0, tensor.detach().view(-1))


def saved_buffers(model: nn.Module) -> list[Shard]:
    """The controllers' state, which is the same on every rank."""
    routers = [(name, m) for name, m in model.named_modules() if isinstance(m, Router)]
    return [shard for name, router in routers for shard in whole_shards(router.named_buffers(name))]


def initialize(model: nn.Module, shards: Iterable[Shard], config: Config) -> None:
    """Start the controllers, and fill any parts of the model's parameters."""
    given = _router_state(model, config.run.seed)
    for shard in [*shards, *saved_buffers(model)]:
        if shard.name in given:
            shard.values.copy_(given[shard.name].flatten()[shard.start :][: len(shard.values)])
        else:
            fill_randomly([shard], config)


def _router_state(model: nn.Module, seed: int) -> dict[str, Tensor]:
    """What the routers' constructors give their buffers, and their parameters but `weight`."""
    state: dict[str, Tensor] = {}
    for prefix, layer in model.named_modules():
        if isinstance(layer, MoELayer):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(derive_seed(seed, prefix))
                routers = layer.new_routers()
            for name, router in routers.items():
                own = [*router.named_buffers(), *router.named_parameters()]
                state |= {f"{prefix}.{name}.{k}": v.detach() for k, v in own if k != "weight"}
    return state


def fill_randomly(shards: Iterable[Shard], config: Config) -> None:
    """Norms with 1, and matrices with normal noise."""
    for name, shape, start, values in shards:
        if len(shape) == 1:
            values.fill_(1)
            continue
        stop = start + len(values)
        for first in range(start - start % _SEEDED_BLOCK, stop, _SEEDED_BLOCK):
            generator = torch.Generator().manual_seed(derive_seed(config.run.seed, name, first))
            noise = torch.randn(min(_SEEDED_BLOCK, math.prod(shape) - first), generator=generator)
            low, high = max(first, start), min(first + len(noise), stop)
            values[low - start : high - start] = (
                noise[low - first : high - first] * config.model.init_std
            )
