"""The language model: Qwen3's blocks, with a routed layer in place of their MLPs."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from moe_train.config.connections import ConnectionsConfig
from moe_train.config.routing import BalanceConfig, MoEConfig
from moe_train.models.moe.auxiliary import CUT_OFF, Balancer, in_batch
from moe_train.models.moe.routed_layer import moe_layers, recording
from moe_train.models.transformer.block import RoutedModel, router_logits
from moe_train.models.transformer.connected import ConnectedModel
from moe_train.records import IGNORE

_ARGUMENTS = list(inspect.signature(Qwen3ForCausalLM.forward).parameters)[1:]


@strict
class RoutedConfig(Qwen3Config):
    model_type = "moe_train"
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads it for any class that transformers lacks

    moe: dict[str, Any] | None = None  # the `model.moe` section
    paths: dict[str, Any] | None = None  # the `model.paths` section
    connections: dict[str, Any] | None = None  # the `model.connections` section
    objective: str = "causal"
    vocab_multiple: int = 1  # to which the embedding's and the output matrix's rows are padded
    # The marks of extensions, which only those read.
    bits: bool = False
    events: dict[str, Any] | None = None
    # How an upcycled model's attention may differ from Qwen3's.
    qk_norm: bool = True
    output_bias: bool = True  # whether `attention_bias` goes for the output projection too
    # For trainers other than ours, under transformers' names.
    balance: dict[str, Any] | None = None  # the `balance` section
    output_router_logits: bool | None = None  # None means in training mode
    num_experts_per_tok: int = 0
    router_aux_loss_coef: float | None = None  # on transformers' scale, where balance gives top-k

    def __post_init__(self, **kwargs: Any) -> None:
        moe = MoEConfig.model_validate(self.moe or {"experts": 0})
        self.num_experts_per_tok = moe.top_k
        if self.router_aux_loss_coef is None:
            load = BalanceConfig.model_validate(self.balance or {}).load
            self.router_aux_loss_coef = load / moe.top_k if moe.experts else 0.0
        super().__post_init__(**kwargs)

    @property
    def padded_vocab_size(self) -> int:
        return int(-(-self.vocab_size // self.vocab_multiple) * self.vocab_multiple)

    def get_mtp_config(self) -> Any:
        """Return the config of the heads, whose blocks are those of the class that it exports to.

        GLM4-MoE's always have experts. In the other classes, head k is built as block k is.
        """
        config = super().get_mtp_config()
        if self.moe and self.moe["router"] == "sigmoid":
            config.moe = self.moe | {"dense_layers": 0, "layers": None}
        return config

    def balance_config(self) -> BalanceConfig:
        load = (self.router_aux_loss_coef or 0) * self.num_experts_per_tok
        return BalanceConfig.model_validate({**(self.balance or {}), "load": load})


@dataclass
class RoutedOutput(CausalLMOutputWithPast):
    """Its own fields come last, so that the others keep their places in a tuple."""

    aux_loss: Tensor | None = None  # the load-balancing loss, on transformers' scale
    router_logits: tuple[Tensor, ...] | None = None


class PaddedHead(nn.Linear):
    """An output layer whose last rows only align its matmul. They get no logits."""

    def __init__(self, config: RoutedConfig) -> None:
        super().__init__(config.hidden_size, config.padded_vocab_size, bias=False)
        self.config = config

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)[..., : self.config.vocab_size].contiguous()


class RoutedForCausalLM(Qwen3ForCausalLM):
    config: RoutedConfig
    _no_split_modules: list[str] = []  # noqa: RUF012  (its body names them)

    def __init__(self, config: RoutedConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        connections = ConnectionsConfig.model_validate(config.connections or {})
        self.model = (ConnectedModel if connections.kind == "layers" else RoutedModel)(config)
        self.vocab_size = config.vocab_size
        self.lm_head = PaddedHead(config)
        self.post_init()

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Resize them, and drop the padding, since transformers takes every row for a token."""
        embedding = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if len(embedding.weight) == self.config.vocab_size:
            self.config.vocab_multiple = 1
        return embedding

    @wraps(Qwen3ForCausalLM.forward)
    def forward(self, *args: Any, output_router_logits: bool | None = None, **kwargs: Any) -> Any:
        """With `output_router_logits`, the loss includes the config's auxiliary losses."""
        flag = output_router_logits
        asked = self.config.output_router_logits if flag is None else flag
        is_asked = self.training if asked is None else asked
        layers = moe_layers(self.model) if is_asked else []
        if not layers or layers[0].tokens is not None:  # our own step adds them itself
            return super().forward(*args, **kwargs)
        as_tuple = kwargs.pop("return_dict", self.config.return_dict) is False
        with recording(layers) as contexts:
            output = super().forward(*args, return_dict=True, **kwargs)
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        self._renew_balancer()
        balancer = self._balancer
        valid = self._valid_tokens(given)
        lengths = valid.sum(1)
        count = None
        if output.loss is not None and torch.is_grad_enabled() and balancer.is_cut_off(contexts):
            raise ValueError(CUT_OFF)
        # The global batch's count is of labels. Weighted by theirs, sequences add up to it.
        if output.loss is not None and (count := given.get("num_items_in_batch")) is not None:
            labels = given.get("shift_labels")
            lengths = ((given["labels"][:, 1:] if labels is None else labels) != IGNORE).sum(1)
        placed = [in_batch(*pair, valid) for pair in zip(layers, contexts, strict=True)]
        sums = balancer.sums(placed, lengths)
        tokens = lengths.sum().clamp_min(1)
        if output.loss is not None:
            output.loss = output.loss + sums.penalty / (tokens if count is None else count)
        aux_loss = self.config.num_experts_per_tok * sums.aux["load"] / tokens
        routed = RoutedOutput(**output, aux_loss=aux_loss, router_logits=router_logits(contexts))
        return (routed if asked else output).to_tuple() if as_tuple else routed

    @torch.compiler.assume_constant_result  # which then runs it, and does not trace it
    def _renew_balancer(self) -> None:
        balance = self.config.balance_config()
        if balance.scope == "global":
            warnings.warn(
                "only moe-train's step has balance.scope=global; using sequence", stacklevel=1
            )
            balance.scope = "sequence"
        self._balancer = Balancer(moe_layers(self.model), balance)

    def _valid_tokens(self, arguments: Mapping[str, Any]) -> Tensor:
        """Return [R, L] what is not padding, from the arguments of a forward pass."""
        embedder = self.model.embedder
        names = [embedder.argument] if embedder else ["input_ids", "inputs_embeds"]
        inputs: Tensor = next(arguments[name] for name in names if arguments.get(name) is not None)
        mask = arguments.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:  # with a cache, it has earlier tokens too
            return mask[:, -inputs.shape[1] :].bool()
        return inputs.new_ones(inputs.shape[:2], dtype=torch.bool)


def register_auto_classes() -> None:
    AutoConfig.register(RoutedConfig.model_type, RoutedConfig, exist_ok=True)
    AutoModelForCausalLM.register(RoutedConfig, RoutedForCausalLM, exist_ok=True)
