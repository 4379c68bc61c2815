"""A token's id alone decides its experts: the baseline that a learned router must beat."""

import torch
from torch import Tensor

from moe_train.config.routing import MoEConfig
from moe_train.routing.context import Tokens
from moe_train.routing.noise import keyed_uniform
from moe_train.routing.router import Router


class HashRouter(Router):
    hash_key: Tensor  # [1]
    learns = uses_bias = False

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__(hidden_size, config)
        del self.weight
        self.register_buffer("hash_key", torch.randint(2**31, (1,)))

    def project(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        if tokens.first_row is None and not tokens.has_ids:
            raise ValueError("the hash router needs input_ids, not inputs_embeds alone")
        draws = keyed_uniform(self.experts, self.hash_key, tokens.ids)
        return torch.special.ndtri(draws).log_softmax(1)  # normalised, so that the z-loss is 0

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        chosen = logits.topk(self.top_k).indices
        return logits, torch.zeros_like(logits).scatter_(1, chosen, 1 / self.top_k)

    def weigh(self, scores: Tensor) -> Tensor:
        return torch.full_like(scores, 1 / self.top_k)
