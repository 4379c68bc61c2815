"""Turns a dense Llama-style model into ours, with experts that start as parts of its MLPs."""

import logging
import re
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.errors import UserError, first_that_holds
from moe_train.models.builder import backbone_config
from moe_train.models.initial_weights import fill_randomly, whole_shards
from moe_train.models.moe.experts import is_factor
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.seeds import derive_seed

logger = logging.getLogger(__name__)

# Their blocks are Qwen3's, but for a norm and some biases.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_KEPT = (
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def upcycled_backbone(dense: PreTrainedConfig, config: Config) -> RoutedConfig:
    model, family = config.model, dense.model_type
    if family not in FAMILIES or dense.hidden_act != "silu" or getattr(dense, "mlp_bias", False):
        raise UserError(
            f"model.moe.experts would upcycle {model.pretrained}, which is a {family} model; that "
            f"needs one of {', '.join(FAMILIES)}, with SwiGLU MLPs that have no bias. Leave "
            "model.moe.experts out to fine-tune it as it is"
        )
    if model.moe.expert != "swiglu":
        raise UserError(f"an upcycled model's experts are its MLPs, not {model.moe.expert}")
    _check_split(model)
    window = getattr(dense, "sliding_window", None)
    kinds = ["sliding_attention" if window else "full_attention"] * model.layers
    return backbone_config(
        config,
        dense.vocab_size,
        vocab_multiple=1,
        **{key: getattr(dense, key) for key in _KEPT},
        qk_norm=family == "qwen3",
        attention_bias=family == "qwen2" or getattr(dense, "attention_bias", False),
        output_bias=family != "qwen2",
        use_sliding_window=bool(window),
        sliding_window=window,
        layer_types=getattr(dense, "layer_types", None) or kinds,
    )


def _check_split(model: ModelConfig) -> None:
    parts, rest = divmod(model.mlp_size, model.moe.expert_size)
    if rest:
        sizes = [model.mlp_size // n for n in (1, 2, 3, 4, 6, 8, 16) if model.mlp_size % n == 0]
        raise UserError(
            f"model.moe.expert_size ({model.moe.expert_size}) must divide the MLP's width "
            f"({model.mlp_size}); try one of {sizes}"
        )
    if any(pool.experts % parts for pool in model.moe.pools()):
        raise UserError(
            f"model.moe.expert_size splits each MLP in {parts}, so model.moe.experts, or each "
            f"group's, must be a multiple of {parts}"
        )


def warn_of_a_changed_start(model: ModelConfig) -> None:
    parts, pools = model.mlp_size // model.moe.expert_size, model.moe.pools()
    reasons = {
        "only the softmax and sigmoid routers give weights that sum to 1": any(
            pool.router not in ("softmax", "sigmoid") and (pool.router, parts) != ("hash", 1)
            for pool in pools
        ),
        "weights sum to 1 only with model.moe.normalize and a top_k above 1": any(
            pool.router != "hash" and not (pool.normalize and pool.top_k > 1) for pool in pools
        ),
        f"a whole MLP takes a top_k that is a multiple of {parts}": any(
            p.top_k % parts for p in pools
        ),
        "model.moe.capacity_factor drops some of a token's experts": model.moe.capacity_factor,
        "some tokens skip the experts; model.paths.warmup_steps delays that": (
            model.paths.enabled and not model.paths.warmup_steps and model.paths.force != "expert"
        ),
    }
    if reason := first_that_holds(reasons):
        logger.warning("the upcycled model does not start as the dense one: %s", reason)


def upcycled_tensor(dense: Callable[[str], Tensor], config: Config, name: str) -> Tensor | None:
    """None for one that starts anew.

    With an MLP split in G parts, expert e is part e mod G, and the G experts of one copy start
    with the same row of the router. So a token's experts add up to whole MLPs.
    """
    if is_factor(name):
        return None
    model, moe = config.model, config.model.moe
    found = re.fullmatch(r"(model\.layers\.(\d+)\.mlp)\.(.+)", name)
    if not found or int(found[2]) not in moe.routed_blocks(model.layers):
        return dense(name)
    prefix, own, parts = found[1], found[3], model.mlp_size // moe.expert_size

    def experts(projection: str) -> Tensor:
        """[E, n, d]."""
        weight = dense(f"{prefix}.{projection}.weight").float()
        neurons = weight.T if projection == "down_proj" else weight
        stack = neurons.unflatten(0, (parts, -1)).repeat(moe.experts // parts, 1, 1)
        return _with_new_neurons(stack, config, prefix, projection)

    if own == "experts.gate_up_proj":
        return torch.cat([experts("gate_proj"), experts("up_proj")], 1)
    if own == "experts.down_proj":  # each part's weights sum to 1 / G in each group
        return experts("down_proj").mT * (parts / sum(pool.scale for pool in moe.pools()))
    if own in ("shared_experts.down_proj.weight", "standard.down_proj"):
        shared = moe.shared_experts * moe.expert_size
        width = model.paths.standard_size(moe) if "standard" in own else shared
        return torch.zeros(model.hidden_size, width)
    if gate := re.fullmatch(r"gate(?:s\.(\d+))?\.weight", own):
        rows = torch.empty(moe.pools()[int(gate[1] or 0)].experts // parts, model.hidden_size)
        fill_randomly(next(whole_shards([(name, rows)])), config.run.seed, model.init_std)
        return rows.repeat_interleave(parts, 0)
    return None


def _with_new_neurons(stack: Tensor, config: Config, prefix: str, projection: str) -> Tensor:
    """Each expert's own share of them, the same in its three matrices, drawn like the old ones."""
    experts, neurons, width = stack.shape
    if count := round(config.model.reinit_fraction * neurons):
        which, values = (
            torch.Generator().manual_seed(derive_seed(config.run.seed, prefix, key))
            for key in ("neurons", projection)
        )
        chosen = torch.rand(experts, neurons, generator=which).argsort(1)[:, :count]
        noise = torch.randn(experts, count, width, generator=values)
        stack[torch.arange(experts)[:, None], chosen] = stack.mean() + stack.std() * noise
    return stack
