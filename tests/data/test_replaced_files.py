"""A file that is replaced by another of its size, while it is cached or trained on."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from moe_train import UserError, load_config
from moe_train.data import builder, source_text
from moe_train.data.corpus import prepare_corpus
from moe_train.data.tokenised import shard
from moe_train.extensions.events import builder as event_builder
from tests.support.corpora import corpus_of, texts_of


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(tmp_path / "cache"))


def write(name, letter):
    """The file keeps its size and its time of modification, as with `rsync -t`."""
    texts = [f"{letter * 9} {number:03}" for number in range(100)]
    path = Path(name)
    if path.suffix == ".npy":
        np.save(path, np.array([id_ for text in texts for id_ in [*text.encode(), 256]], "u2"))
    elif path.suffix == ".arrow":
        table = pa.table({"text": texts})
        with pa.ipc.new_stream(name, table.schema) as writer:
            writer.write_table(table)
    else:
        path.write_text("\n".join(["text", *texts]))
    os.utime(path, (10**9, 10**9))
    return name


def replace_before(patch, module, function, name):
    original = getattr(module, function)

    def replacing(*arguments, **keywords):
        write(name, "b")
        return original(*arguments, **keywords)

    patch.setattr(module, function, replacing)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.arrow"])
def test_text_is_not_cached_under_the_hash_of_what_it_replaced(name, monkeypatch):
    with monkeypatch.context() as patch:
        replace_before(patch, source_text, "write_spool", name)
        with pytest.raises(UserError, match=f"{name} has changed"):
            corpus_of(write(name, "a"))
    corpus = corpus_of(write(name, "a"))
    assert "b" not in "".join(texts_of(corpus, corpus.train))


def test_nor_when_it_is_read_again_for_another_tokenizer(monkeypatch):
    corpus_of(write("a.csv", "a"))
    replace_before(monkeypatch, builder, "_separate", "a.csv")
    with pytest.raises(UserError, match=r"a\.csv has changed"):
        corpus_of("a.csv", tokenizer="bpe", vocab_size=260)


def test_nor_is_an_event_table(monkeypatch):
    data = {"train": write("a.csv", "a"), "format": "events", "events": {"inputs": "text"}}
    replace_before(monkeypatch, event_builder, "sort_events", "a.csv")
    with pytest.raises(UserError, match=r"a\.csv has changed"):
        prepare_corpus(load_config({"data": data}).data)


def test_nor_is_a_token_file(monkeypatch):
    replace_before(monkeypatch, shard, "_write_index", "a.npy")
    with pytest.raises(UserError, match=r"a\.npy has changed"):
        corpus_of(write("a.npy", "a"))


def test_a_token_file_in_use_may_be_replaced_only_by_a_copy():
    store = corpus_of(write("a.npy", "a")).train["data"]
    write("a.npy", "a")
    assert store.row(0, 4)[0].ids.tolist() == [256, *b"aaa"]
    write("a.npy", "b")
    for _ in range(2):
        with pytest.raises(UserError, match=r"a\.npy has changed while it was in use"):
            store.row(0, 4)
