"""The validation loss of a smoothed bigram model: the figure that a trained model must beat.

    python benchmarks/bigram.py [PRESET|FILE.yaml] [key=value ...]

It counts the pairs that training would see, and smooths them by interpolated Kneser-Ney with the
discount that suits the validation text best, which favours the baseline.
"""

import sys

import numpy as np
from numpy.typing import NDArray

from moe_train import load_config
from moe_train.cli.settings import split_settings
from moe_train.data.corpus import prepare_corpus
from moe_train.data.store import TokenStore
from moe_train.data.tokenizer import vocabulary_size


def count_pairs(stores: dict[str, TokenStore], vocabulary: int) -> NDArray[np.int64]:
    counts = np.zeros((vocabulary, vocabulary), np.int64)
    for store in stores.values():
        following = np.roll(store.tokens, -1)
        following[store.offsets[1:] - 1] = store.info.end_id
        np.add.at(counts, (store.tokens, following), 1)
    return counts


def kneser_ney_loss(train: NDArray[np.int64], val: NDArray[np.int64], discount: float) -> float:
    seen, totals = train > 0, train.sum(1, keepdims=True)
    continuation = (seen.sum(0) + 1) / (seen.sum() + len(seen))
    spare = np.where(totals > 0, discount * seen.sum(1, keepdims=True), 1)
    probability = ((train - discount * seen) + spare * continuation) / np.maximum(totals, 1)
    return float(-(val * np.log(probability)).sum() / val.sum())


if __name__ == "__main__":
    source, overrides = split_settings(sys.argv[1:])
    corpus = prepare_corpus(load_config(source, *overrides).data)
    size = vocabulary_size(corpus.tokenizer)
    pairs = count_pairs(corpus.train, size), count_pairs(corpus.val, size)
    best = min(kneser_ney_loss(*pairs, discount) for discount in (0.3, 0.5, 0.7, 0.8, 0.9, 0.99))
    print(f"bigram validation loss {best:.4f}")
