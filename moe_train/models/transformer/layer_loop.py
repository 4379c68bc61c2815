"""What transformers' layer loop prepares for its blocks, for the loops that are our own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

_MASKS = {
    "full_attention": create_causal_mask,
    "sliding_attention": create_sliding_window_causal_mask,
}


class Pass(NamedTuple):
    embedded: Tensor  # [R, L, d]
    positions: Tensor  # [R or 1, L]
    cache: Any
    arguments: list[dict[str, Any]]  # of each block's attention


def begin_pass(
    body: Any,
    input_ids: Tensor | None,
    attention_mask: Tensor | dict[str, Tensor | None] | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **others: Any,
) -> Pass:
    config = body.config
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("give one of input_ids and inputs_embeds")
    embedded = body.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    if use_cache is None:
        use_cache = config.use_cache and not body.training
    if cache is None and use_cache:
        cache = DynamicCache(config=config)
    if position_ids is None:
        seen = 0 if cache is None else cache.get_seq_length()
        position_ids = seen + torch.arange(embedded.shape[1], device=embedded.device)[None]
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform] * len(body.layers)
    shared = {"cache": cache, "position_ids": position_ids}
    masks = attention_mask
    if not isinstance(masks, dict):
        given = {"config": config, "inputs_embeds": embedded, "attention_mask": masks, **shared}
        masks = {kind: _MASKS[kind](**given) for kind in set(kinds)}
    shared |= {"position_embeddings": body.rotary_emb(embedded, position_ids), **others}
    arguments = [shared | {"attention_mask": masks[kind]} for kind in kinds]
    return Pass(embedded, position_ids, cache, arguments)


def within_documents(embedded: Tensor, positions: Tensor | None, present: Tensor | None) -> Tensor:
    """Return [R, 1, L, L] to add to the scores, so that no token sees other documents or padding.

    Told only not to be causal, transformers would let packed documents see each other.
    """
    documents = torch.zeros_like(embedded[..., 0], dtype=torch.int64)
    if positions is not None:
        documents = documents + (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
    if present is not None:
        documents = documents.where(present.bool(), -1)
    apart = documents[:, None, :, None] != documents[:, None, None, :]
    return apart.to(embedded.dtype) * torch.finfo(embedded.dtype).min
