"""Rows from Python read as the same rows in a file do."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from moe_train import UserError
from moe_train.data.given_rows import as_locations, store_rows, with_stored_rows
from tests.support.corpora import corpus_of, texts_of
from tests.support.text import documents

TEXTS = [f"caf\u00e9 {text}" for text in documents(60)]
ROWS = [{"text": text, "number": number} for number, text in enumerate(TEXTS)]
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}]}
    for text in TEXTS
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fingerprint_in_a_file(rows, **data):
    Path("file.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return corpus_of("file.jsonl", **data).fingerprint()


@pytest.mark.parametrize("rows", [ROWS, CHATS])
@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_rows_give_the_tokens_of_a_file(rows, container):
    assert corpus_of(as_locations(container(rows))).fingerprint() == fingerprint_in_a_file(rows)


def test_strings_are_paths_so_that_a_mistyped_one_is_never_read_as_text():
    for strings in (["my notes"], TEXTS):
        with pytest.raises(UserError, match="write each row as"):
            as_locations(strings)
    paths = ["my notes.txt", "more notes/", "corpus", "owner/name"]
    assert as_locations(paths) == paths


def test_arrays_are_stored_as_lists():
    ids = [[number, 7, 8, 9] for number in range(60)]
    stored = store_rows([{"input_ids": np.array(row)} for row in ids], "data")
    assert corpus_of(stored).fingerprint() == fingerprint_in_a_file({"input_ids": r} for r in ids)


@pytest.mark.parametrize("data", [{"encoding": "cp1252"}, {"tokenizer": "bits"}])
def test_settings_for_files_do_not_change_how_rows_are_read(data):
    expected = fingerprint_in_a_file(ROWS, format="jsonl", **data)
    assert corpus_of(store_rows(ROWS, "data"), **data).fingerprint() == expected


def test_a_dataset_is_stored_as_it_shows_its_rows():
    dataset = datasets.Dataset.from_list(ROWS).select(range(59, 9, -1))
    same_rows = datasets.Dataset.from_list(ROWS[59:9:-1])
    assert store_rows(dataset, "data") == store_rows(same_rows, "data")
    upper = dataset.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    corpus = corpus_of(store_rows(upper, "data"))
    found = texts_of(corpus, corpus.train) + texts_of(corpus, corpus.val)
    assert sorted(found) == sorted(text.upper() for text in TEXTS[10:])


def test_lost_or_damaged_rows_come_back_under_the_same_name(cache):
    path = store_rows(ROWS, "data")
    expected = corpus_of(path).fingerprint()
    Path(path).write_text("damaged")
    assert corpus_of(store_rows(ROWS, "data")).fingerprint() == expected
    shutil.rmtree(cache)
    with pytest.raises(UserError, match="give the same rows again"):
        corpus_of(path)
    assert store_rows(ROWS, "data") == path
    assert Path(path).stat().st_mode & 0o077 == 0


def test_rows_may_stand_wherever_a_path_does():
    path = store_rows(ROWS, "data")
    train = {"a": ROWS, "b": {"path": ROWS, "text_field": "text"}, "c": "c.txt"}
    assert with_stored_rows({"data": {"train": train, "val": ROWS, "seq_len": 8}})["data"] == {
        "train": {"a": [path], "b": {"path": [path], "text_field": "text"}, "c": "c.txt"},
        "val": [path],
        "seq_len": 8,
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: datasets.DatasetDict(train=rows, test=rows), "the splits train, test"),
        (lambda rows: rows.to_iterable_dataset(), "is an IterableDataset"),
        (lambda rows: rows.to_pandas(), "data.train is of the type DataFrame"),
        (lambda rows: [rows[0], 5], r"data.train\[1\] is of the type int"),
        (lambda rows: [rows[0], {"text": b"a"}], r"data.train\[1\] cannot be stored.*bytes"),
        (lambda rows: [{"text": "\ud800"}], r"data.train\[0\] cannot be stored.*surrogate"),
    ],
)
def test_what_cannot_be_stored_is_named(make, message, cache):
    with pytest.raises(UserError, match=message):
        with_stored_rows({"data": {"train": make(datasets.Dataset.from_list(ROWS))}})
    assert not list(cache.glob("rows/*"))
