"""Builds batches in which documents stay apart."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moe_train.data.store import Store
from moe_train.records import IGNORE, Batch

Row = tuple[Store, int]
_SHORT = 128  # in narrower rows, padding costs less than another pass would
FIELDS = ("input_ids", "labels", "attention_mask", "position_ids")  # that `as_batch` reads


def pack(rows: Sequence[Row], seq_len: int) -> Batch:
    """Pack the rows into a batch. What a row leaves empty is padding."""
    shape = len(rows), seq_len
    input_ids = np.zeros(shape, np.int64)
    targets = np.full(shape, IGNORE, np.int64)
    starts = np.zeros(shape, bool)
    valid = np.zeros(shape, bool)
    answers: dict[str, Tensor] = {}
    for index, (store, number) in enumerate(rows):
        end = 0
        for piece in store.row(number, seq_len):
            start, end = end, end + len(piece.ids)
            input_ids[index, start:end], targets[index, start:end], values = piece
            starts[index, end : end + 1] = True
            if values is not None:
                answers = answers or {"values": torch.zeros(*shape, values.shape[1])}
                answers["values"][index, start:end] = torch.from_numpy(values)
        valid[index, :end] = True
    ids, labels, restarts, mask = map(torch.from_numpy, (input_ids, targets, starts, valid))
    keys = torch.tensor([number for _, number in rows])
    return Batch(ids, labels, _positions(restarts), mask, keys, answers=answers)


def without_padding(batch: Batch, multiple: int) -> Batch:
    """Return a packed batch without the last positions that no row fills, in such multiples."""
    longest = max(1, int(batch.valid.sum(1).max()))
    return batch.at_positions(slice(longest + -longest % multiple))


def single_documents(rows: Sequence[NDArray[np.int64]], like: Batch) -> Batch:
    """Return rows of one document each, in place of another batch's.

    Each token predicts the next.
    """
    ids = torch.zeros(like.valid.shape, dtype=torch.int64)
    valid = torch.zeros(like.valid.shape, dtype=torch.bool)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = torch.from_numpy(row)
        valid[index, : len(row)] = True
    made = as_batch({"input_ids": ids, "attention_mask": valid})
    return made.to(like.valid.device)._replace(keys=like.keys)


def documents_in(batch: Batch) -> Iterator[Batch]:
    """Yield the documents in order, each as a batch of one row without padding."""
    length = batch.valid.shape[1]
    flat = [tensor.reshape(1, -1) for tensor in batch[:4]]
    is_valid = batch.valid.flatten().tolist()
    for start, end in pairwise(batch.document_bounds().tolist()):
        if is_valid[start]:
            ids, targets, positions, valid = (tensor[:, start:end] for tensor in flat)
            yield Batch(ids, targets, positions, valid, batch.keys[start // length, None])


def grouped_by_length(documents: list[Batch], tokens: int) -> list[Batch]:
    """Return batches of a document in each row, with at most that many tokens, padding included."""
    groups: list[list[Batch]] = []
    width = 0
    for document in sorted(documents, key=lambda document: -document.valid.numel()):
        length = document.valid.numel()
        wastes = width > max(2 * length, _SHORT)
        if not groups or wastes or (len(groups[-1]) + 1) * width > tokens:
            groups.append([])
            width = length
        groups[-1].append(document)
    return list(map(one_to_a_row, groups))


def one_to_a_row(documents: list[Batch]) -> Batch:
    def rows(field: str, padding: int) -> Tensor:
        return pad_sequence([getattr(document, field)[0] for document in documents], True, padding)

    ids = rows("input_ids", 0)
    keys = torch.cat([document.keys for document in documents])
    # Padding comes last, where no causal layer sees it, so it needs no mask of its own.
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    return Batch(ids, rows("targets", IGNORE), positions, rows("valid", False), keys)


def as_batch(batch: Mapping[str, Tensor]) -> Batch:
    """Accept a batch in transformers' conventions, where `labels` are not shifted."""
    _check_fields(batch)
    input_ids = batch["input_ids"]
    valid = batch.get("attention_mask", torch.ones_like(input_ids)).bool()
    starts = torch.zeros_like(valid)
    starts[:, 1:] = valid[:, 1:] != valid[:, :-1]
    if "position_ids" in batch:
        starts[:, 1:] |= batch["position_ids"].diff() != 1
    elif ((starts & valid).sum(1) + valid[:, 0] > 1).any():
        raise ValueError("attention_mask may mark padding only at the ends of a row")
    targets = torch.full_like(input_ids, IGNORE, dtype=torch.int64)
    continues = valid[:, 1:] & ~starts[:, 1:]
    targets[:, :-1] = batch.get("labels", input_ids)[:, 1:].where(continues, IGNORE)
    keys = torch.arange(len(valid), device=valid.device)
    return Batch(input_ids.where(valid, 0), targets, _positions(starts), valid, keys)


def _check_fields(batch: Mapping[str, Tensor]) -> None:
    if "input_ids" not in batch:
        raise ValueError("a batch is a mapping with the key input_ids")
    shapes = {name: list(tensor.shape) for name, tensor in batch.items()}
    if any(len(shape) != 2 or shape != shapes["input_ids"] for shape in shapes.values()):
        raise ValueError(f"a batch's tensors must share one shape [rows, length]; got {shapes}")


def _positions(starts: Tensor) -> Tensor:
    """Count from 0 along each row, and again from each start. [R, L] -> [R, L]."""
    steps = torch.arange(starts.shape[1], device=starts.device)
    return steps - (steps * starts).cummax(1).values
