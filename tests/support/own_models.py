"""A model as a user would write it, with nothing of transformers'."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_train
from tests.support.models import VOCABULARY


class Block(nn.Module):
    def __init__(self, **moe):
        super().__init__()
        self.mix, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.ffn = moe_train.MoE(16, expert_size=11, init_std=0.3, **moe)

    def forward(self, x):
        x = x + self.mix(x.cumsum(1)) / 4
        return x + self.ffn(self.norm(x))


class Net(nn.Module):
    """Its two layers differ in size, and its output matrix is tied."""

    def __init__(self, reentrant=None, **moe):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.reentrant = nn.Embedding(VOCABULARY, 16), reentrant
        self.blocks = nn.ModuleList([Block(experts=4, **moe), Block(experts=6, top_k=3, **moe)])
        self.head = nn.Linear(16, VOCABULARY)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, shift=None):
        x = self.embed(ids) if shift is None else self.embed(ids) + shift[:, None, None]
        for block in self.blocks:
            recomputed = self.reentrant is not None
            x = checkpoint(block, x, use_reentrant=self.reentrant) if recomputed else block(x)
        return self.head(x)


def load_loss(logits, valid, top_k):
    """By its definition: for each sequence, and then weighted by their lengths."""
    total = 0
    for own, kept in zip(logits.view(*valid.shape, -1), valid, strict=True):
        chances, experts = own[kept].softmax(1), own.shape[1]
        counts = chances.topk(top_k).indices.flatten().bincount(minlength=experts)
        total = total + kept.sum() * experts * (counts / counts.sum() * chances.mean(0)).sum()
    return total / valid.sum()


def router_logits(routers):
    """A list that gets each call's."""
    seen = []
    for router in routers:
        router.register_forward_hook(lambda _, __, record: seen.append(record.logits))
    return seen
