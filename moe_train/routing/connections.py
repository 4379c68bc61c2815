"""Routers that choose what a layer or a head reads. S sources, H query heads, G key heads."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from moe_train.routing.context import Tokens
from moe_train.routing.taps import Tap


class Connector(nn.Module):
    """Its output is the strength of each connection, for each token or else for each row."""

    by_row = False
    label: str  # of its figures in the saved dynamics

    def initial_values(self) -> dict[str, Tensor]:
        """By name, for the tensors that do not start at random or, if they are vectors, at 1."""
        raise NotImplementedError


class LayerMixer(Connector):
    """Each token's weights over the sources of one layer. At first it reads the newest alone."""

    def __init__(self, block: int, hidden_size: int, inner_size: int, widths: list[int]) -> None:
        """`widths` has how many sets of weights each of Q, K, V and the residual stream gets."""
        super().__init__()
        self.label, self.widths, self.shape = f"layers/{block}", widths, (sum(widths), block + 1)
        self.logits_tap = Tap()
        self.inner = nn.Linear(hidden_size, inner_size, bias=False)
        # Its bias is the learned base, which as a bias has no weight decay.
        self.outer = nn.Linear(inner_size, sum(widths) * (block + 1))

    def initial_values(self) -> dict[str, Tensor]:
        base = torch.zeros(self.shape)
        base[:, -1] = 1
        weight = torch.zeros(self.outer.out_features, self.outer.in_features)
        return {"outer.weight": weight, "outer.bias": base.flatten()}

    def forward(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        """[R, L, d] -> [R, L, sum(widths), S]."""
        weights = self.outer(gelu(self.inner(hidden.flatten(0, 1)))).float()
        return self.logits_tap(weights, tokens).view(*hidden.shape[:2], *self.shape)
