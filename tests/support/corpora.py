"""Prepares corpora and reads them back."""

from itertools import pairwise

from moe_train import load_config
from moe_train.data.corpus import prepare_corpus


def corpus_of(train, **data):
    settings = {"train": train, "tokenizer": "bytes", **data}
    return prepare_corpus(load_config({"data": settings}).data)


def texts_of(corpus, stores):
    return [
        corpus.tokenizer.decode(store.tokens[start + 1 : stop].tolist())
        for store in stores.values()
        for start, stop in pairwise(store.offsets)
    ]
