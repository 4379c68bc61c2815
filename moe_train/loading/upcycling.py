"""Turns a dense Llama-style model into ours, with experts that start as parts of its MLPs."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.config.seams import ROUTERS
from moe_train.errors import UserError, first_that_holds
from moe_train.loading.source import ModelSource, SourceView
from moe_train.models.builder import backbone_config
from moe_train.models.initial_weights import fill_randomly, whole_shards
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.records import LazyTensor
from moe_train.seeds import derive_seed
from moe_train_kernels.formats import Encoding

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


class Upcycled(SourceView):
    """A dense model as the MoE that a run's settings make of it.

    With an MLP split in G parts, expert e is part e mod G, and the G experts of one copy start
    with the same row of the router. So a token's experts add up to whole MLPs.
    """

    def __init__(self, dense: ModelSource, run: Config) -> None:
        super().__init__(dense)
        self.config = _upcycled_backbone(dense.config, run)
        self._run = run
        self._parts = run.model.mlp_size // run.model.moe.expert_size

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        model = self._run.model
        moe = model.moe
        mlp = self._routed_mlp_of(name)
        if mlp is None:
            return self.base.tensor(name)
        attribute = name.removeprefix(f"{mlp}.")
        if attribute == "experts.gate_up_proj":
            return torch.cat([self._stack(mlp, "gate_proj"), self._stack(mlp, "up_proj")], 1)
        if attribute == "experts.down_proj":  # each part's weights sum to 1 / G in each group
            total_weight = sum(pool.scale for pool in moe.pools())
            return self._stack(mlp, "down_proj").mT * (self._parts / total_weight)
        if attribute == "shared_experts.down_proj.weight":
            return torch.zeros(model.hidden_size, moe.shared_experts * moe.expert_size)
        if attribute == "standard.down_proj":
            return torch.zeros(1, model.hidden_size, model.paths.standard_size(moe))
        if router := re.fullmatch(r"gate(?:s\.(\d+))?\.weight", attribute):
            pool = moe.pools()[int(router[1] or 0)]
            rows = torch.empty(pool.experts // self._parts, model.hidden_size)
            [shard] = whole_shards([(name, rows)])
            fill_randomly(shard, self._run.run.seed, model.init_std)
            return rows.repeat_interleave(self._parts, 0)
        return None

    def encoding(self, name: str) -> Encoding | None:
        return None if self._routed_mlp_of(name) else self.base.encoding(name)

    def leaves_alone(self, name: str) -> bool:
        return not self._routed_mlp_of(name)

    def origin_of(self, name: str) -> None:
        """Name none, since the dense model's files are not those of this one."""

    def _routed_mlp_of(self, name: str) -> str | None:
        """Return the path of the routed layer that a tensor is in, if it is in one."""
        model = self._run.model
        found = re.match(r"(model\.layers\.(\d+)\.mlp)\.", name)
        is_routed = found and int(found[2]) in model.moe.routed_blocks(model.layers)
        return found[1] if found and is_routed else None

    def _stack(self, mlp: str, projection: str) -> Tensor:
        """Return one of an MLP's matrices as [E, n, d]."""
        weight = self.base.read(f"{mlp}.{projection}.weight")
        neurons = weight.T if projection == "down_proj" else weight
        copies = self._run.model.moe.experts // self._parts
        stack = neurons.unflatten(0, (self._parts, -1)).repeat(copies, 1, 1)
        _redraw_neurons(stack, self._run, mlp, projection)
        return stack

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def check(self) -> None:
        self.base.check()
        train = self._run.train
        if _routers_learn(self._run) and train.trains_in_part and "router" not in train.unfreeze:
            raise UserError(
                "the upcycled model's routers would stay as random as they start; add router to "
                "train.unfreeze or, for routing that is not learnt, set model.moe.router=hash"
            )
        warn_of_a_changed_start(self._run.model)

    def keep_original(self, folder: Path) -> None:
        """Keep nothing, since an export is of another class than the dense model."""


def upcycles(source: ModelSource, config: Config) -> bool:
    """Return whether a new run asks for experts in a dense pretrained model."""
    return bool(source.files and config.model.moe.experts and not moe_layers(source.outline))


def upcycling_settings(config: Config) -> dict[str, Any]:
    """Return the settings that upcycling adds. LoRA alone would leave the new routers random."""
    train = config.train
    if train.lora.rank and _routers_learn(config) and not train.is_given("unfreeze"):
        return {"train.unfreeze": ["router"]}
    return {}


def _routers_learn(config: Config) -> bool:
    model = config.model
    routers = (ROUTERS.load(pool.router, model.trust_remote_code) for pool in model.moe.pools())
    return model.paths.enabled or any(router.learns for router in routers)


def _upcycled_backbone(dense: PreTrainedConfig, config: Config) -> RoutedConfig:
    model = config.model
    family = dense.model_type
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
    parts = model.mlp_size // model.moe.expert_size
    pools = model.moe.pools()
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


def _redraw_neurons(stack: Tensor, config: Config, mlp: str, projection: str) -> None:
    """Draw a share of each expert's neurons anew: the same in its three matrices, like the old."""
    experts, neurons, width = stack.shape
    count = round(config.model.reinit_fraction * neurons)
    if not count:
        return
    choice_generator = torch.Generator().manual_seed(derive_seed(config.run.seed, mlp, "neurons"))
    value_generator = torch.Generator().manual_seed(derive_seed(config.run.seed, mlp, projection))
    chosen = torch.rand(experts, neurons, generator=choice_generator).argsort(1)[:, :count]
    noise = torch.randn(experts, count, width, generator=value_generator)
    stack[torch.arange(experts)[:, None], chosen] = stack.mean() + stack.std() * noise
