"""Tiny models and batches, and the gradients that a step applies to them."""

import torch

import moe_train

VOCABULARY = 50
ALL_LOSSES = {"load": 0.3, "z": 0.05, "importance": 0.2, "entropy": 0.4}
NO_LOSSES = dict.fromkeys(ALL_LOSSES, 0)


def tiny_model(*overrides):
    sizes = "model.hidden_size=16", "model.layers=2", "model.heads=2", "model.init_std=0.2"
    experts = "model.moe.experts=4", "model.moe.expert_size=11"
    return moe_train.build_model(
        moe_train.load_config(None, *sizes, *experts, *overrides), VOCABULARY
    )


def ragged_batch(seed=0, rows=8, length=12):
    """Rows of unequal lengths, with unequal numbers of labels."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(3, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < lengths
    scored = torch.rand(rows, length, generator=generator) < torch.linspace(0.3, 1, rows)[:, None]
    labels = input_ids.where(mask & scored, -100)
    return {"input_ids": input_ids, "labels": labels, "attention_mask": mask.long()}


def split(batch, parts):
    chunks = [tensor.chunk(parts) for tensor in batch.values()]
    return [dict(zip(batch, part, strict=True)) for part in zip(*chunks, strict=True)]


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def step_gradients(model, batches, **options):
    """The step's result, and the gradients that reached the optimizer. No weight moves."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    seen = {}
    optimizer.register_step_pre_hook(
        lambda *_: seen.update({name: p.grad.clone() for name, p in model.named_parameters()})
    )
    return moe_train.train_step(model, batches, optimizer, **{"clip": 0, **options}), seen


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()
