"""Ideas for the `fast` recipe, as `recipe.py ideas` tries them. They are for one process."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

from moe_train.loading.untrained import Untrained
from moe_train.models.transformer.block import RoutedModel
from moe_train.optim.muon import Muon


class Hyperball(Muon):
    """MuonH (Wen et al.): each matrix keeps its first norm, and moves by `speed * lr` of that."""

    def __init__(self, groups, lr, speed):
        super().__init__(groups, 0.9, 4, lr=lr, betas=(0.5, 0.99), fused=True)
        self.speed = speed

    @torch.no_grad()
    def step_matrices(self, engine, gradients, lr, dtype):
        self.matrices = {name: m._replace(weight_decay=0) for name, m in self.matrices.items()}
        parameters = dict(engine.model.named_parameters())
        weights = [parameters[name].view(-1, *m.shape) for name, m in self.matrices.items()]
        earlier = [weight.clone() for weight in weights]
        super().step_matrices(engine, gradients, lr, dtype)
        for weight, before in zip(weights, earlier, strict=True):
            radius = norms(before)
            update = weight.sub_(before)
            moved = update.mul_(self.speed * lr * radius / norms(update)).add_(before)
            moved.mul_(radius / norms(moved))


def norms(matrices):
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-20)


@contextmanager
def bigram_table(rows):
    """Add to each token's embedding a row, from 0, that it and the token before it hash to."""
    build = RoutedModel.__init__

    def build_with_table(model, config):
        build(model, config)
        table = model.embed_bigrams = nn.Embedding(rows, config.hidden_size)

        def add(_, arguments, embedded):
            [ids] = arguments
            before = nn.functional.pad(ids, (1, -1))
            return embedded + table((before * 1_000_003 + ids * 7919) % rows)

        model.embed_tokens.register_forward_hook(add)

    def first_value(source, name):
        return torch.zeros(rows, source.config.hidden_size) if "bigrams" in name else None

    with (
        patch.object(RoutedModel, "__init__", build_with_table),
        patch.object(Untrained, "tensor", first_value),
    ):
        yield
