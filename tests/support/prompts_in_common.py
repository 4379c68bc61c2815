"""Batches whose documents begin alike, and a model's results for each document alone."""

import torch
from torch.nn.functional import cross_entropy

from moe_train.data.packing import as_batch, documents_in
from moe_train.models.readout import target_loss

PROMPT, OTHER = list(range(20, 31)), [20, 21, 7, 8, 9]
# By row. One document is the start of the one before it, and one has nothing in common with it.
DOCUMENTS = [
    [[*PROMPT, 1, 2, 3], [*PROMPT, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]],
    [[*PROMPT, 4, 5, 14], PROMPT[:6], [*OTHER, 1], [*OTHER, 2, 3]],
    [[40, 41, 42]],
]
DISTINCT = 14 + 10 + 1 + 0 + 4 + 2 + 3


def packed(rows=DOCUMENTS, length=36):
    """A batch of those documents, padded on the right."""
    ids = torch.zeros(len(rows), length, dtype=torch.int64)
    positions, mask = torch.zeros_like(ids), torch.zeros_like(ids)
    for row, documents in enumerate(rows):
        tokens = [(token, place) for own in documents for place, token in enumerate(own)]
        positions[row, len(tokens) :] = torch.arange(length - len(tokens))
        for column, (token, place) in enumerate(tokens):
            ids[row, column], positions[row, column], mask[row, column] = token, place, 1
    return as_batch({"input_ids": ids, "position_ids": positions, "attention_mask": mask})


def with_gradients(model, loss):
    """The loss, and its gradient for each weight that has one."""
    model.zero_grad()
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


def results_on(model, batch):
    return with_gradients(model, target_loss(model, batch) / batch.valid.sum())


def results_of_each_alone(model, batch):
    """By transformers' own forward, with one call for each document."""
    total = 0
    for document in documents_in(batch):
        logits = model(input_ids=document.input_ids, use_cache=False).logits[0]
        total += cross_entropy(logits, document.targets[0], reduction="sum")
    return with_gradients(model, total / batch.valid.sum())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
