"""Finds the tokens that a trained model has yet to learn."""

import logging
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.config.schema import Config
from moe_train.data.store import Store
from moe_train.data.tokenizer import vocabulary_size
from moe_train.errors import UserError
from moe_train.loading.tensor_rows import row_blocks, rows_at
from moe_train.records import LazyTensor

logger = logging.getLogger(__name__)

# How near a row may lie to another, as a share of the median row's distance from the mean. Granite
# 3.1's unused tokens lie within 0.03 of each other, and its template's are over 0.11 from any.
_INDISTINCT = 0.05
# Of each source of data, at most so many sequences and tokens are searched.
_MOST_SEQUENCES = 2**14
_MOST_TOKENS = 2**26
_SAMPLED_ROWS = 4096  # for the median
_SHOWN = 5


def find_new_tokens(
    config: Config,
    backbone: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    known: PreTrainedTokenizerBase | None,
) -> set[int]:
    """Return the ids that the model has no row for, or knows as other tokens.

    A tokenizer may add tokens, and rename added ones, such as those that a family reserves. One
    with other ordinary tokens is another vocabulary, which needs the whole matrices trained anew.

    Args:
        known: the tokenizer that the model was trained with, if the run has another.
    """
    rows = backbone.get_text_config().vocab_size
    size = vocabulary_size(tokenizer)
    vocabulary = tokenizer.get_vocab()
    if known is None:
        if any(id_ >= rows for id_ in _ordinary_ids(tokenizer)):
            raise UserError(
                f"the tokenizer {config.data.tokenizer} has {size:,} tokens, but the embedding of "
                f"{config.model.pretrained} only {rows:,}, and the others are no added tokens. "
                "Keep the model's own tokenizer in its folder, and name yours in data.tokenizer"
            )
        return set(range(rows, size))
    known_vocabulary = known.get_vocab()
    changed = {id_ for token, id_ in vocabulary.items() if known_vocabulary.get(token) != id_}
    is_relearnt = config.train.trains_in_full("embedding") and config.train.trains_in_full("output")
    if (moved := changed & _ordinary_ids(known)) and (size > rows or not is_relearnt):
        before, now = (each.convert_ids_to_tokens(min(moved)) for each in (known, tokenizer))
        raise UserError(
            f"the tokenizer {config.data.tokenizer} is not the model's own with tokens added: id "
            f"{min(moved)} is {now!r} in it, and {before!r} to the model. Leave data.tokenizer "
            "out, or add your tokens to the model's tokenizer"
        )
    return changed.union(range(rows, size))


def _ordinary_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return set(tokenizer.get_vocab().values()).difference(tokenizer.added_tokens_decoder)


def tokens_to_train(
    matrices: list[Tensor | LazyTensor],
    new: set[int],
    trained: set[int],
    tokenizer: PreTrainedTokenizerBase,
    stores: Iterable[Store],
    seq_len: int,
) -> set[int]:
    """Return the tokens whose rows must train, although the matrices are frozen.

    They are the `new` ones, and the data's special tokens that the model never learnt.

    Args:
        matrices: the starting values of the frozen embedding and output matrix.
        trained: the tokens that have rows of their own already.
    """
    special = _special_tokens_in(stores, tokenizer, seq_len) - new - trained
    untrained = {token for matrix in matrices for token in untrained_among(special, matrix)}
    for kind, ids in {"new": new, "untrained": untrained}.items():
        if ids:
            first = ", ".join(map(str, tokenizer.convert_ids_to_tokens(sorted(ids)[:_SHOWN])))
            shown = first + ", ..." * (len(ids) > _SHOWN)
            logger.info("also training the rows of %d %s token(s): %s", len(ids), kind, shown)
    return new | untrained


def _special_tokens_in(
    stores: Iterable[Store], tokenizer: PreTrainedTokenizerBase, seq_len: int
) -> set[int]:
    """Return the added and special tokens in the data, or in an even sample of a large source."""
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    is_seen = np.zeros(vocabulary_size(tokenizer), bool)
    for store in stores:
        count = store.row_count(seq_len)
        stride = -(-count // max(1, min(_MOST_SEQUENCES, _MOST_TOKENS // seq_len)))
        for number in range(0, count, max(1, stride)):
            for piece in store.row(number, seq_len):
                is_seen[piece.ids] = True
                is_seen[piece.targets[piece.targets >= 0]] = True
    return {token for token in special if is_seen[token]}


def untrained_among(tokens: Iterable[int], matrix: Tensor | LazyTensor) -> set[int]:
    """Return those whose row is all but zero, the mean row, or another token's row.

    Pre-training gives all unseen tokens the same gradient, and weight decay wears their random
    start away. No adapter further in can tell such tokens apart.
    """
    if not (ids := sorted(token for token in tokens if token < matrix.shape[0])):
        return set()
    rows = rows_at(matrix, ids).float()
    nearest = rows.norm(dim=1)
    total = torch.zeros(matrix.shape[1], dtype=torch.float64)
    sample = []
    stride = -(-matrix.shape[0] // _SAMPLED_ROWS)
    first = 0
    for block in map(Tensor.float, row_blocks(matrix)):  # once, since it may take gigabytes
        is_itself = torch.tensor(ids)[:, None] == torch.arange(first, first + len(block))
        nearest = nearest.minimum(_distances_to_nearest(rows, block, is_itself))
        total += block.sum(0)
        sample.append(block[-first % stride :: stride].clone())
        first += len(block)
    mean = (total / first).float()
    nearest = nearest.minimum((rows - mean).norm(dim=1))
    is_untrained = nearest <= _INDISTINCT * (torch.cat(sample) - mean).norm(dim=1).median()
    return {token for token, untrained in zip(ids, is_untrained.tolist(), strict=True) if untrained}


def _distances_to_nearest(rows: Tensor, block: Tensor, is_barred: Tensor) -> Tensor:
    """Return how far each of N rows is from the nearest of a block's M. `is_barred` is [N, M]."""
    # The squared distances less each row's own squared norm, which only choose the neighbours.
    scores = block.norm(dim=1).square() - 2 * rows @ block.T
    best, neighbours = scores.masked_fill(is_barred, torch.inf).min(1)
    return (rows - block[neighbours]).norm(dim=1).where(best.isfinite(), torch.inf)
