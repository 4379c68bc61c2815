"""No source trains on what is held out, however either has it stored."""

import json
from pathlib import Path

import numpy as np
import pytest

from moe_train.data import overlap
from moe_train.data.tokenised import shard
from tests.support.chats import ASK, GOOD, said
from tests.support.corpora import corpus_of
from tests.support.text import documents, write_jsonl

TEXTS = [*documents(40), "stop", "pots"]  # the last two have the same length and sum


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(shard, "_BLOCK_TOKENS", 37)
    monkeypatch.setattr(overlap, "_BLOCK_TOKENS", 37)


def saved(form, name, texts):
    if form == "text":
        return write_jsonl(Path(f"{name}.jsonl"), texts)
    if form == "rows":
        return rows(name, [{"input_ids": [*text.encode(), 256]} for text in texts])
    np.save(f"{name}.npy", np.array([i for text in texts for i in (*text.encode(), 256)], form))
    return f"{name}.npy"


def rows(name, content):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    return f"{name}.jsonl"


def scored(stores):
    """Each document's text, from what the model is given and is to predict."""
    pieces = (piece for store in stores.values() for piece in store.row(0, 10**5) if len(piece.ids))
    tokens = ([*piece.ids[:1], *piece.targets] for piece in pieces)
    return sorted(bytes(int(id_) for id_ in ids if 0 <= id_ < 256).decode() for ids in tokens)


PAIRS = [("u2", "i4"), ("u2", "text"), ("text", "u2"), ("rows", "u2"), ("text", "rows")]


@pytest.mark.parametrize(("train", "val"), PAIRS)
def test_documents_of_data_val_are_left_out_of_training(train, val):
    held = [*TEXTS[:2], *TEXTS[20:23], "stop"]
    corpus = corpus_of(saved(train, "a", TEXTS + TEXTS[:1]), val=saved(val, "b", held))
    assert scored(corpus.val) == sorted(held)
    assert scored(corpus.train) == sorted(set(TEXTS) - set(held))


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_what_one_source_holds_out_another_does_not_train_on(first, second):
    sources = {"a": saved(first, "a", TEXTS), "b": saved(second, "b", TEXTS[::-1])}
    corpus = corpus_of(sources, val_fraction=0.2)
    held = set(scored(corpus.val))
    assert len(held) > 5
    assert scored(corpus.train) == sorted(2 * [*set(TEXTS) - held])


def test_a_file_in_two_sources_loses_the_longer_of_its_held_tails_in_both():
    text = " ".join(TEXTS).encode("ascii", "ignore").decode()
    shared, other = saved("u2", "a", [text]), saved("u2", "b", [text[::-1]])
    corpus = corpus_of({"a": shared, "b": [shared, other]}, val_fraction=0.5, val_max_bytes=400)
    assert corpus.val["a"].info.tokens == 100
    assert scored(corpus.train) == sorted([text[:-99], text[:-99], text[::-1][:-49]])


def test_a_conversation_is_held_out_however_its_row_spells_it():
    held = rows("b", [{"prompt": "When?", "completion": "Noon."}])
    other = {"messages": [ASK, said("assistant", "Dusk.")]}
    corpus = corpus_of(rows("a", [{"messages": [ASK | {"id": 7}, GOOD]}, other]), val=held)
    assert corpus.fingerprint() == corpus_of(rows("c", [other]), val=held).fingerprint()


@pytest.mark.parametrize("form", ["text", "rows", "u2"])
def test_white_space_at_its_end_does_not_hide_a_held_out_document(form):
    held = saved("rows", "b", [f"{text}\n" for text in TEXTS[:3]])
    corpus = corpus_of(saved(form, "a", TEXTS), val=held)
    assert scored(corpus.train) == sorted(TEXTS[3:])
