"""Embeds a model's inputs other than token ids."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moe_train.config.extensions import marked_in

NOISE_KNOTS = 11


class Embedder(ABC):
    """An extension's way to embed what its models take in place of `input_ids`.

    It is built from the model's config, and has no weights: it uses the embedding's rows.
    """

    argument: str  # the keyword of the model's forward, for a tensor [R, L, ...]

    @abstractmethod
    def ids(self, inputs: Tensor, /) -> Tensor:
        """Return [R, L] ids that stand for the inputs wherever a token's id is wanted."""

    @abstractmethod
    def embed(self, table: nn.Module, inputs: Tensor, /) -> Tensor:
        """Return [R, L, d]."""


def embedder_for(config: PreTrainedConfig) -> Embedder | None:
    """Return None for a model that takes token ids."""
    extension = marked_in(vars(config))
    if extension is None or extension.embedder is None:
        return None
    embedder: Embedder = extension.load("embedder")(config)
    return embedder


def embed_level(table: nn.Module, level: Tensor | None) -> Tensor:
    """Map noise levels [R], from 0 to 1, to [R, 1, d] on the line between the two nearest knots."""
    knots = torch.arange(NOISE_KNOTS, device=next(table.parameters()).device)
    place = knots[:1] if level is None else level * (NOISE_KNOTS - 1)
    rows = table(knots)
    nearness = (1 - (place[:, None] - knots).abs()).clamp_min(0).to(rows.dtype)
    summed: Tensor = (nearness[..., None] * rows).sum(1, keepdim=True)
    return summed
