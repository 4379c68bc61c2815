"""A nanoGPT-style model with MoE layers, in its own loop under DeepSpeed.

deepspeed --num_gpus 2 examples/own_loop.py
"""

from pydoc_data.topics import topics

import deepspeed
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import moe_train

WIDTH, HEADS, LAYERS, LENGTH = 64, 4, 2, 64
MICRO_BATCH, ACCUMULATION = 4, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm_2, self.ffn = nn.LayerNorm(WIDTH), moe_train.MoE(WIDTH, experts=8, top_k=2)

    def forward(self, x):
        x = x + self.attention(self.norm_1(x))
        return x + self.ffn(self.norm_2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary=256):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def main(steps=200):
    torch.manual_seed(0)
    model = GPT()
    settings = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH, 1)
    draws = torch.Generator().manual_seed(engine.global_rank)
    with moe_train.Monitor(engine, diag_steps=2, file="runs/own-loop.jsonl") as monitor:
        for _ in range(steps):
            starts = torch.randint(len(windows), (ACCUMULATION, MICRO_BATCH), generator=draws)
            batches = [{"input_ids": windows[own]} for own in starts]
            monitor.step(moe_train.train_step(engine, batches, balance={"load": 0.01}))


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
