"""A layer loop and a block in which each layer reads all the earlier ones. S is their number."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from moe_train.config.connections import ConnectionsConfig
from moe_train.models.transformer.block import RoutedBlock, RoutedModel, tokens_in
from moe_train.models.transformer.fused import FusedAttention
from moe_train.models.transformer.layer_loop import begin_pass
from moe_train.routing.connections import LayerMixer
from moe_train.routing.context import Tokens


class ConnectedModel(RoutedModel):
    _no_split_modules = ["ConnectedBlock"]  # noqa: RUF012

    def new_block(self, number: int) -> RoutedBlock:
        return ConnectedBlock(self.config, number, ConnectedAttention(self.config, number))

    @capture_outputs
    def run_layers(self, input_ids: Tensor | None, valid: Tensor | None, **kwargs: Any) -> Any:
        start = begin_pass(self, None, **kwargs)
        tokens = tokens_in(start.embedded, input_ids, start.positions, valid)
        sources = [start.embedded]
        for block, arguments in zip(self.layers, start.arguments, strict=True):
            sources.append(block(sources[-1], *sources[:-1], tokens=tokens, **arguments))
        return BaseModelOutputWithPast(last_hidden_state=self.norm(sources[-1]), cache=start.cache)


class ConnectedBlock(RoutedBlock):
    def __init__(self, config: Any, number: int, attention: FusedAttention) -> None:
        super().__init__(config, number, attention)
        settings = ConnectionsConfig.model_validate(config.connections)
        heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        widths = [*(heads if settings.mixing == "head" else [1, 1, 1]), 1]
        self.mixer = LayerMixer(number, config.hidden_size, settings.mixer_size, widths)

    def repeated_weights(self) -> int:
        """Count the weights that a token meets again, since heads project every source."""
        projections = self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj
        pairs = zip(projections, self.mixer.widths, strict=False)
        by_head = sum(
            p.numel() for linear, width in pairs if width > 1 for p in linear.parameters()
        )
        return int(by_head * (self.mixer.shape[1] - 1))

    def forward(self, newest: Tensor, *earlier: Tensor, tokens: Tokens, **kwargs: Any) -> Tensor:  # type: ignore[override]
        sources = torch.stack([*earlier, newest], 2)  # [R, L, S, d]
        normed = self.input_layernorm(sources)
        weights = self.mixer(normed[:, :, -1], tokens)
        *for_attention, for_stream = weights.split(self.mixer.widths, 2)
        attended, _ = self.self_attn(normed, mixing=for_attention, **kwargs)
        # Not a matrix product, which autocast would round.
        stream = (for_stream.mT.to(sources.dtype) * sources).sum(2) + attended
        return self.feed_forward(stream, tokens)


class ConnectedAttention(FusedAttention):
    def forward(  # type: ignore[override]
        self, sources: Tensor, mixing: list[Tensor], **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`mixing` has weights [R, L, heads or 1, S] for each of Q, K and V."""
        pairs = zip((self.q_proj, self.k_proj, self.v_proj), mixing, strict=True)
        queries, keys, values = (self._mixed(sources, *pair) for pair in pairs)
        return self.attend(queries, keys, values, **kwargs)

    def _mixed(self, sources: Tensor, project: nn.Module, weights: Tensor) -> Tensor:
        weights = weights.mT.to(sources.dtype)
        by_head = (-1, self.head_dim)
        if weights.shape[-1] == 1:  # all heads agree, so one projection serves
            heads: Tensor = project((weights * sources).sum(2)).unflatten(-1, by_head)
            return heads
        heads = project(sources).unflatten(-1, by_head)
        return (weights[..., None].to(heads.dtype) * heads).sum(2)
