"""A pretrained block in which each attention head has an input and an output of its own.

Its modules keep their names. Inputs and outputs of the H heads are [R, H, L, d].
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from moe_train.models.transformer.fused import attention


class _Projection(nn.Module):
    """With the weights of one of transformers' own, for heads of that size."""

    def __init__(self, stock: nn.Linear, size: int) -> None:
        super().__init__()
        self.weight = stock.weight
        self.bias = stock.bias
        self.out_features = stock.out_features
        self.size = size


class _IntoHeads(_Projection):
    """Each query head projects its own input through the rows of its head, or of its group."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows, heads, length, width = inputs.shape
        groups = self.out_features // self.size
        by_group = inputs.reshape(rows, groups, -1, width).transpose(0, 1).flatten(1, 2)
        projected = by_group @ self.weight.view(groups, self.size, width).mT
        if self.bias is not None:
            projected = projected + self.bias.view(groups, 1, -1).to(projected.dtype)
        return projected.unflatten(1, (rows, -1)).transpose(0, 1).reshape(rows, heads, length, -1)


class _OutOfHeads(_Projection):
    def forward(self, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Map [R, L, H, size] to each head's output, and the bias [d], which is no head's."""
        weight = self.weight.view(self.out_features, *attended.shape[2:])
        outputs = torch.einsum("rlhs,dhs->rhld", attended, weight).contiguous()
        bias = outputs.new_zeros(self.out_features) if self.bias is None else self.bias.clone()
        return outputs, bias


class _NormOfAllHeads(nn.Module):
    """OLMo-2's: one root mean square for a layer's queries, for its keys, or for its heads' sum."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight = stock.weight
        self.eps = stock.variance_epsilon

    def forward(self, heads: Tensor, bias: Tensor | None = None) -> Any:
        size = heads.shape[-1]
        if bias is None:
            weight = self.weight.view(-1, 1, size)
            normed = rms_norm(heads.transpose(1, 2).float(), [heads.shape[1], size], eps=self.eps)
            weight = weight.repeat_interleave(heads.shape[1] // len(weight), 0)
            return normed.transpose(1, 2).to(heads.dtype) * weight
        squares = (heads.float().sum(1) + bias).square().mean(-1, keepdim=True)
        scale = (self.weight * (squares + self.eps).rsqrt()).to(heads.dtype)
        return heads * scale[:, None], bias * scale


class GatedAttention(nn.Module):
    num_key_value_groups = 1  # each query head has made its own keys
    is_causal = True

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.config = stock.config
        self.layer_idx = stock.layer_idx
        self.scaling = stock.scaling
        throughout = getattr(stock.config, "sliding_window", None)
        self.sliding_window = getattr(stock, "sliding_window", throughout)
        self.q_proj, self.k_proj, self.v_proj = (
            _IntoHeads(linear, stock.head_dim)
            for linear in (stock.q_proj, stock.k_proj, stock.v_proj)
        )
        self.o_proj = _OutOfHeads(stock.o_proj, stock.head_dim)
        norms: list[Any] = [getattr(stock, name, nn.Identity()) for name in ("q_norm", "k_norm")]
        if _norms_after(stock.config):
            norms = [_NormOfAllHeads(norm) for norm in norms]
        self.q_norm, self.k_norm = norms

    def forward(
        self,
        inputs: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        cache: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        queries = self.q_norm(self.q_proj(inputs))
        keys = self.k_norm(self.k_proj(inputs))
        queries, keys = apply_rotary_pos_emb(queries, keys, *position_embeddings)
        values = self.v_proj(inputs)
        attended, _ = attention(self, queries, keys, values, attention_mask, cache, **kwargs)
        outputs: tuple[Tensor, Tensor] = self.o_proj(attended)
        return outputs


class GatedBlock(GradientCheckpointingLayer):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norms_after = _norms_after(stock.self_attn.config)
        self.self_attn = GatedAttention(stock.self_attn)
        self.mlp = stock.mlp
        if self.norms_after:
            self.post_attention_layernorm = _NormOfAllHeads(stock.post_attention_layernorm)
            self.post_feedforward_layernorm = stock.post_feedforward_layernorm
        else:
            self.input_layernorm = stock.input_layernorm
            self.post_attention_layernorm = stock.post_attention_layernorm

    def forward(
        self, stream: Tensor, inputs: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the new ungated stream, the heads' outputs, and all else that was added."""
        if self.norms_after:
            outputs, bias = self.post_attention_layernorm(*self.self_attn(inputs, **kwargs))
        else:
            outputs, bias = self.self_attn(self.input_layernorm(inputs), **kwargs)
        outputs = outputs.to(stream.dtype)
        stream = stream + (outputs.sum(1) + bias)
        if self.norms_after:
            fed = self.post_feedforward_layernorm(self.mlp(stream))
        else:
            fed = self.mlp(self.post_attention_layernorm(stream))
        return stream + fed, outputs, fed + bias


def _norms_after(config: Any) -> bool:
    return bool(config.model_type == "olmo2")
