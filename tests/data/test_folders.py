"""A dataset's folder gives what the `datasets` library gives."""

import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import moe_train
from moe_train import UserError
from tests.support.corpora import corpus_of, texts_of
from tests.support.text import documents, write_jsonl

PLAIN_CARD = "---\nlicense: mit\n---\n# Tides\n"
CARD = """---
configs:
- config_name: north
  default: true
  data_files:
  - {split: train, path: n/a*}
  - {split: holdout, path: [n/b.jsonl]}
- config_name: south
  data_dir: s
---
"""
SUBSETS = ["n/a1.jsonl", "n/a2.jsonl", "n/b.jsonl", "s/train.jsonl", "s/dev.jsonl"]


def write_folder(names, card=PLAIN_CARD):
    """Each file of rows has one document, which is its name."""
    for name in names:
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name]}), path)
        else:
            path.write_text(json.dumps({"text": name}) if path.suffix == ".jsonl" else name)
    if card:
        Path("set/README.md").write_text(card)


def trained_on(source, **data):
    corpus = corpus_of(source, val=write_jsonl(Path("other.jsonl"), ["other"]), **data)
    return sorted(texts_of(corpus, corpus.train))


def validated_on(source):
    corpus = corpus_of(write_jsonl(Path("other.jsonl"), ["other"]), val=source)
    return sorted(texts_of(corpus, corpus.val))


SHARDS = [f"data/{name}-00000-of-00001.parquet" for name in ("train", "train_sft", "test")]
LAYOUTS = {
    "shards": (SHARDS, PLAIN_CARD, {}),
    "a split of any name": (SHARDS, PLAIN_CARD, {"split": "train_sft"}),
    "names of files": (["a_train.jsonl", "a_val.jsonl", "all.jsonl", "LICENSE", "a.py"], None, {}),
    "names of folders": (["train/test.jsonl", "train/b.jsonl", "eval/c.jsonl"], None, {}),
    "the test split": (["train.jsonl", "test-1.jsonl"], None, {"split": "test"}),
    "no splits": (["a.parquet", "b.parquet", "notes.txt", "logo.png"], PLAIN_CARD, {}),
    "no card": (["a.jsonl", "make.py"], None, {}),
    "a card's default": (SUBSETS, CARD, {}),
    "a card's split": (SUBSETS, CARD, {"split": "holdout"}),
    "a card's subset": (SUBSETS, CARD, {"subset": "south"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_the_files_that_datasets_would_load(layout):
    names, card, keys = LAYOUTS[layout]
    write_folder(names, card)
    builder = datasets.load_dataset_builder("set", keys.get("subset"), cache_dir="theirs")
    theirs = builder.config.data_files[keys.get("split", "train")]
    expected = sorted(str(Path(file).relative_to(Path("set").resolve())) for file in theirs)
    assert trained_on({"path": "set", **keys}) == expected


def test_without_a_train_split_the_files_outside_the_others_are_trained_on():
    write_folder(["a.txt", "b.txt", "test.txt", "eval/c.txt"])
    assert trained_on("set") == ["a.txt", "b.txt"]
    assert len(trained_on("set/**")) == 5


def test_a_glob_of_folders_reads_each_as_a_dataset():
    write_folder(["a/train.txt", "a/test.txt", "b/train.txt", "b/dev.txt"], card=None)
    assert trained_on("set/*") == ["a/train.txt", "b/train.txt"]


@pytest.mark.parametrize(
    ("names", "keys", "expected"),
    [
        (["train.txt", "dev.txt", "test.txt"], {}, "dev.txt"),
        (["train.txt", "test.txt"], {}, "test.txt"),
        (["train.txt", "test.txt"], {"split": "train"}, "train.txt"),
        (["a.txt"], {}, "a.txt"),
        (["val-0.txt"], {"split": "train"}, "val-0.txt"),  # as a stored config has it
    ],
)
def test_validation_reads_the_split_that_is_meant_for_it(names, keys, expected):
    write_folder(names)
    assert validated_on({"path": "set", **keys}) == [expected]


def test_a_run_writes_down_its_validation_split_and_so_keeps_it(quick):
    Path("set").mkdir()
    write_jsonl(Path("set/train.jsonl"), documents(50))
    write_jsonl(Path("set/test.jsonl"), documents(5, seed=1))
    settings = *quick, "data.train=set", "data.val=set", "run.dir=run"
    assert [s.documents for s in moe_train.describe_data(None, *settings).sources] == [50, 5]
    moe_train.train(None, *settings, "train.steps=1")
    assert moe_train.load_config("run/config.yaml").data.val["data"].split == "test"
    run = moe_train.train(None, *settings, "train.steps=2")
    assert moe_train.evaluate("run", data="set")["val/loss"] == run.metrics["val/loss"]


def test_saved_datasets_are_read_without_their_stale_and_cached_files():
    stale, train, test = (datasets.Dataset.from_dict({"text": [*t]}) for t in ("xy", "ab", "cd"))
    stale.save_to_disk("set/train", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk("set")
    datasets.load_from_disk("set")["train"].map(lambda row: {"text": "mapped"})
    assert trained_on("set") == trained_on("set/train") == ["a", "b"]
    assert validated_on("set") == validated_on("set/test") == ["c", "d"]
    next(Path("set/test").glob("*.arrow")).unlink()
    with pytest.raises(UserError, match=r"00001\.arrow is missing"):
        validated_on("set")


def test_turns_that_datasets_saved_as_json_are_turns():
    turns = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": "Yes."}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_dict({"messages": [turns]}, features).save_to_disk("set")
    Path("rows.jsonl").write_text(json.dumps({"messages": turns}))
    assert trained_on("set") == trained_on("rows.jsonl")


def test_an_arrow_file_is_read_and_a_truncated_one_is_named():
    pyarrow.feather.write_feather(pa.table({"text": documents(99)}), "a.arrow")
    assert trained_on("a.arrow") == sorted(documents(99))
    Path("a.arrow").write_bytes(Path("a.arrow").read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.arrow is not a readable Arrow file"):
        trained_on("a.arrow")


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("train.bin", ["val.bin", "meta.pkl", "prepare.py", "input.txt", "readme.md"]),
        ("part-0.npy", ["part-0.csv.gz", "tokenizer.json", "merges.txt"]),
        ("a.bin", ["a_train_indexmap_9ns_doc_idx.npy", "f-GPTDataset-train-shuffle_index.npy"]),
        ("000_a.ds", ["000_a.ds.index", "000_a.ds.metadata"]),
    ],
)
def test_what_tokenising_tools_leave_beside_their_arrays_is_no_data(name, beside):
    write_folder(beside, card=None)
    np.array([*b"tide", 256, *b"heron", 256], "<u2").tofile(f"set/{name}")
    corpus = corpus_of("set", token_dtype="uint16", val=write_jsonl(Path("b.jsonl"), ["b"]))
    pieces = corpus.train["data"].row(0, 99)
    assert [bytes(piece.ids[1:].tolist()) for piece in pieces] == [b"tide", b"heron"]


@pytest.mark.parametrize(
    ("names", "card", "keys", "cause"),
    [
        (["test.jsonl"], None, {}, "has no split 'train'; .* one of test"),
        (["a.jsonl"], None, {"split": "test"}, "has no split 'test'"),
        (["a.jsonl"], None, {"subset": "en"}, "no subset 'en'"),
        (SUBSETS, CARD, {"subset": "east"}, "one of north, south"),
        (SUBSETS, CARD.replace("true", "false"), {}, "has no default subset"),
        (["a.jsonl"], "---\nconfigs: 3\n---\n", {}, "no readable dataset card"),
        (["a.py", "b.py", "train.py"], None, {}, r"most files, such as a\.py, are in no split"),
        (["index.json", "shard.00000.mds.zstd"], None, {}, "MDS"),
        (["index.json", "chunk-0-0.bin"], None, {"token_dtype": "uint16"}, "LitData"),
        (["a.jsonl", "b.jsonl.xz"], None, {}, "binary format, xz"),
        (
            ["ids.npy", "labels_mask.npy"],
            None,
            {"format": "tokens"},
            "says which tokens",
        ),
    ],
)
def test_a_folder_that_cannot_be_read_as_asked_is_refused(names, card, keys, cause):
    write_folder(names, card)
    with pytest.raises(UserError, match=cause):
        trained_on({"path": "set", **keys})


def test_an_unknown_binary_file_is_not_blamed_on_its_encoding():
    Path("a.dat").write_bytes(bytes(range(256)))
    with pytest.raises(UserError, match=r"a\.dat is in a binary format"):
        trained_on("a.dat")


@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        ("set/a.jsonl", "split", "test"),
        ("set/*.jsonl", "subset", "en"),
        ("set/a.jsonl", "revision", "main"),
        ("set/a.jsonl", "quotes", "text"),
        ("set/a.jsonl", "token_dtype", "uint16"),
        ("set/b.txt", "text_field", "body"),
        ("set/b.txt", "rename", {"body": "text"}),
        ("set/c.parquet", "encoding", "cp1252"),
        ("builtin:code", "format", "csv"),
        ("d.npy", "text_field", "body"),
        ("d.npy", "token_dtype", "uint16"),
    ],
)
def test_a_key_that_a_source_has_no_use_for_is_refused(path, key, value):
    write_folder(["a.jsonl", "b.txt", "c.parquet"])
    np.save("d.npy", np.arange(9))
    with pytest.raises(UserError, match=f"`{key}` has no effect on"):
        trained_on({"path": path, key: value})


@pytest.mark.parametrize(
    ("key", "value"), [("text_field", "body"), ("quotes", "text"), ("token_dtype", "uint16")]
)
def test_a_default_that_no_source_reads_is_refused(key, value):
    write_folder(["a.txt"])
    with pytest.raises(UserError, match=rf"data\.{key} has no effect"):
        corpus_of("set", **{key: value})
