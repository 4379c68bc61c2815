"""Qwen3's norm and attention, on the fused ops."""

from typing import Any

from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from moe_train.config.objective import FULL_ATTENTION
from moe_train.models.attention import attend_shared, takes_native
from moe_train.models.hooks import is_customised
from moe_train.models.shared_attention import attend_in_blocks
from moe_train_kernels import linear_native, native
from moe_train_kernels.attention import packed_attention
from moe_train_kernels.norms import Rotation, rms_norm, rotate
from moe_train_kernels.precision import product_dtype, sum_dtype


class FusedRMSNorm(qwen3.Qwen3RMSNorm):
    def forward(self, hidden: Tensor, rotation: Rotation | None = None) -> Tensor:
        return rms_norm(hidden, self.weight, self.variance_epsilon, rotation)


class FusedCentredRMSNorm(FusedRMSNorm):
    """Multiplies by 1 plus its weight, in fp32, as Gemma's and Qwen3.5's norms do."""

    def forward(self, hidden: Tensor, rotation: Rotation | None = None) -> Tensor:
        weight = 1 + self.weight.to(sum_dtype(self.weight))
        return rms_norm(hidden, weight, self.variance_epsilon, rotation).to(hidden.dtype)


def _no_norm(hidden: Tensor, rotation: Rotation | None = None) -> Tensor:
    """It is no module, since transformers gives MTP heads the class of a block's first norm."""
    return hidden if rotation is None else rotate(hidden, rotation)


def _project(layer: Any, inputs: Tensor) -> Tensor:
    """Apply a linear layer. In fp32 on a CPU a plain one takes our matmul, which beats BLAS."""
    is_plain = type(layer) is nn.Linear and not is_customised(layer)
    if not (is_plain and linear_native.suits_trained(inputs, layer.weight)):
        called: Tensor = layer(inputs)
        return called
    output = linear_native.trained_linear(inputs, layer.weight)
    return output if layer.bias is None else output + layer.bias


class FusedAttention(qwen3.Qwen3Attention):
    def __init__(self, config: Any, number: int) -> None:
        super().__init__(config, number)
        del self._modules["q_norm"], self._modules["k_norm"]  # so that a function may follow
        self.q_norm, self.k_norm = (
            FusedRMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else _no_norm
            for _ in range(2)
        )
        if not config.output_bias:
            self.o_proj.bias = None

    def forward(
        self, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        hidden_states = hidden_states.to(product_dtype(hidden_states))  # once for all three
        by_head = (-1, self.head_dim)
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (
            _project(layer, hidden_states).unflatten(-1, by_head) for layer in projections
        )
        return self.attend(queries, keys, values, *args, **kwargs)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None,
        cache: Any = None,
        packed: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from [R, L, heads, size].

        `packed` promises that `position_ids` describe the mask.
        """
        queries = self.q_norm(queries, position_embeddings)
        keys = self.k_norm(keys, position_embeddings)
        if packed and "sharing" not in kwargs and self._suits_native(keys):
            settings = kwargs["position_ids"], self.scaling, self.sliding_window
            mixed = packed_attention(queries, keys, values, *settings)
            return _project(self.o_proj, mixed.flatten(2)), None
        queries, keys, values = (heads.transpose(1, 2) for heads in (queries, keys, values))
        mixed, weights = attention(self, queries, keys, values, attention_mask, cache, **kwargs)
        return _project(self.o_proj, mixed.flatten(2)), weights

    def _suits_native(self, keys: Tensor) -> bool:
        is_served = native.serves(keys.new_empty(0, dtype=sum_dtype(keys)))
        return is_served and takes_native_attention(self.config, len(keys))


def attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, cache: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Attend by the kernel that the config names. [R, heads, L, size] -> [R, L, heads, size]."""
    config = module.config
    if cache is not None:
        keys, values = cache.update(keys, values, module.layer_idx, kwargs=kwargs)
    kernel = ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, qwen3.eager_attention_forward
    )
    options = {"scaling": module.scaling, "sliding_window": module.sliding_window, **kwargs}
    if sharing := options.pop("sharing", None):
        heads = queries, keys, values
        if config._attn_implementation == "eager":
            return attend_in_blocks(kernel, module, heads, sharing, options), None
        return attend_shared(module, heads, sharing, options), None
    dropout = config.attention_dropout * module.training
    mixed, weights = kernel(module, queries, keys, values, mask, dropout=dropout, **options)
    return mixed, weights


def takes_native_attention(config: Qwen3Config, rows: int) -> bool:
    """Return whether a CPU's native kernel can stand in for causal SDPA without dropout."""
    plain = config._attn_implementation == "sdpa" and not config.attention_dropout
    return plain and config.objective not in FULL_ATTENTION and takes_native(config, rows)
