import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import moe_train
from moe_train import UserError, load_config
from moe_train.data.corpus import prepare_corpus
from moe_train.data.packing import pack
from moe_train.data.tokenised import formats, megatron, shard
from moe_train.data.tokenizer import keep_own_start
from tests.support.corpora import corpus_of
from tests.support.runs import series
from tests.support.text import documents, write_jsonl

MEGATRON = Path(__file__).parent / "megatron"
TEXTS = ["The heron waits.", "A café opens. It rains.", "東京", "One. Two. Three."]
END = 256


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(shard, "_BLOCK_TOKENS", 17)  # the first document fills one
    monkeypatch.setattr(megatron, "_BLOCK", 2)


def ids_of(texts, dtype="<u2"):
    return np.array([id_ for text in texts for id_ in (*text.encode(), END)], dtype)


def flat(name, texts, dtype="<u2"):
    ids_of(texts, dtype).tofile(name)
    return name


def llmc(ids, magic=20240520, version=1):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.tobytes()


def tokens_of(train, **data):
    return corpus_of(train, **{"format": "tokens", "token_dtype": "uint16"} | data)


def pieces_of(store):
    return [(p.ids.tolist(), p.targets.tolist()) for p in store.row(0, 10**6) if len(p.ids)]


def texts_in(store):
    return [bytes(ids[1:]).decode() for ids, _ in pieces_of(store)]


@pytest.fixture
def other():
    return {"path": write_jsonl(Path("other.jsonl"), documents(3, seed=9)), "format": "auto"}


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ("text.jsonl", None),
        (MEGATRON / "with_eod.bin", None),
        (MEGATRON / "with_eod", None),
        (MEGATRON / "without_eod.idx", None),
        ("nanogpt.bin", "uint16"),
        ("headerless.npy", "uint32"),
        ("gpt2.bin", None),
        ("llama3.bin", "uint32"),
        ("saved.npy", None),
    ],
)
def test_every_form_gives_the_same_documents(path, dtype, other):
    write_jsonl(Path("text.jsonl"), TEXTS)
    flat("nanogpt.bin", TEXTS)
    flat("headerless.npy", TEXTS, "<u4")
    Path("gpt2.bin").write_bytes(llmc(np.roll(ids_of(TEXTS), 1)))  # its end tokens come first
    Path("llama3.bin").write_bytes(llmc(np.roll(ids_of(TEXTS, "<u4"), 1), 20240801, 7))
    np.save("saved.npy", ids_of(TEXTS, ">i8"))
    store = corpus_of(other, val={"path": path, "token_dtype": dtype}).val["data"]
    expected = [([END, *text.encode()], [*text.encode(), END]) for text in TEXTS]
    assert sorted(pieces_of(store)) == sorted(expected)
    assert (store.info.documents, store.scored_bytes(8)) == (4, len("".join(TEXTS).encode()))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(("before", "after"), [([], [2]), ([1], [2, 2, 2]), ([1], [])])
def test_sequences_of_any_length_are_those_of_the_text(bare, before, after):
    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    if bare:
        keep_own_start(tokenizer)

    def prepared(train, **settings):
        data = {"train": train, "val": "val.txt", **settings}
        return prepare_corpus(load_config({"data": data}).data, tokenizer).train["data"]

    Path("val.txt").write_text("b b")
    text = prepared(write_jsonl(Path("a.jsonl"), ["a", "b", "a b a", "b a " * 20, "a a"]))
    bodies = [ids if bare else ids[1:] for ids, _ in pieces_of(text)]
    np.array([i for ids in bodies for i in (*before, *ids, *after)], "<u2").tofile("a.bin")
    tokens = prepared("a.bin", token_dtype="uint16")
    assert tokens.offsets.tolist() == text.offsets.tolist()
    for length in (2, 3, 7, 64):
        assert tokens.row_count(length) == text.row_count(length)
        numbers = range(text.row_count(length) + 1)
        ours, theirs = (pack([(store, n) for n in numbers], length) for store in (tokens, text))
        assert [field.tolist() for field in ours[:4]] == [field.tolist() for field in theirs[:4]]


def test_shards_are_one_source_whose_tails_are_held_out_and_whose_names_do_not_matter():
    Path("shards").mkdir()
    shards = [documents(60, seed) for seed in range(3)]
    for number, texts in enumerate(shards):
        flat(f"shards/{number}.bin", texts)
    Path("shards/meta.pkl").write_bytes(b"\x80\x04")
    corpus = tokens_of("shards", val_fraction=0.1)
    train, val = corpus.train["data"], corpus.val["data"]
    assert sorted(texts_in(train) + texts_in(val)) == sorted(t for own in shards for t in own)
    assert {texts[-1] for texts in shards} <= set(texts_in(val))
    assert 0.08 < val.info.tokens / (val.info.tokens + train.info.tokens) < 0.12
    assert np.diff(val.offsets).tolist() == [len(text.encode()) + 1 for text in texts_in(val)]
    rows = [piece.ids for n in range(train.row_count(50)) for piece in train.row(n, 50)]
    assert np.concatenate(rows).tolist() == np.roll(ids_of(texts_in(train)), 1).tolist()
    Path("shards/0.bin").rename("shards/9.bin")
    assert tokens_of("shards", val_fraction=0.1).fingerprint() == corpus.fingerprint()


def test_a_file_without_end_tokens_gives_its_tail_and_a_warning(caplog):
    np.arange(4, 204, dtype="<u2").tofile("a.bin")
    corpus = tokens_of("a.bin", val_fraction=0.5, val_max_bytes=40)
    assert pieces_of(corpus.val["data"]) == [([*range(194, 204)], [*range(195, 204), END])]
    assert pieces_of(corpus.train["data"]) == [([END, *range(4, 194)], [*range(4, 195)])]
    assert "no end token (id 256)" in caplog.text


def test_a_folders_validation_file_is_not_trained_on(caplog):
    Path("web").mkdir()
    flat("web/train.bin", TEXTS[:2])
    corpus = tokens_of("web/*", val=flat("web/val.bin", TEXTS[2:]))
    assert (texts_in(corpus.train["data"]), texts_in(corpus.val["data"])) == (TEXTS[:2], TEXTS[2:])
    assert "left out 2 document(s)" in caplog.text


def test_text_beside_token_files_is_held_out_only_without_data_val(other):
    mixed = tokens_of({"a": flat("a.bin", TEXTS), "b": other, "c": flat("c.bin", documents(9))})
    assert [*mixed.train] == [*mixed.val] == ["a", "b", "c"]
    assert sorted(texts_in(tokens_of(other, val="a.bin").train["data"])) == documents(3, seed=9)


def test_only_a_changed_shard_is_read_again(monkeypatch):
    paths = [flat("a.bin", TEXTS), flat("b.bin", ["heron", "tide"])]
    before, read, blocks = tokens_of(paths).fingerprint(), [], shard._blocks
    monkeypatch.setattr(shard, "_blocks", lambda file: read.append(file.path.name) or blocks(file))
    assert tokens_of(paths).fingerprint() == before
    flat("b.bin", ["egret", "tide"])
    assert tokens_of(paths).fingerprint() != before
    assert read == ["b.bin"]


def test_a_file_that_is_cut_short_during_a_run_is_named(other):
    store = tokens_of(flat("a.bin", TEXTS), val=other).train["data"]
    flat("a.bin", TEXTS[:1])
    with pytest.raises(UserError, match=r"a\.bin has changed"):
        store.row(1, 20)


@pytest.mark.parametrize(
    ("name", "content", "dtype", "message"),
    [
        ("a.bin", ids_of(TEXTS).tobytes(), None, "set data.token_dtype"),
        ("a.bin", ids_of(TEXTS).tobytes(), "uint32", "check that its ids are uint32"),
        ("a.bin", ids_of(TEXTS, "<u4").tobytes(), "uint16", "wider than"),
        ("a.bin", ids_of(TEXTS).tobytes()[:-1], "uint16", "ends within an id"),
        ("a.bin", ids_of(TEXTS).tobytes() + b"\1\1", "uint16", "token 67 has the id 257, but"),
        ("a.bin", struct.pack("<2i", 5, -100), "int32", "token 2 has the id -100"),
        ("a.bin", b"", "uint16", "holds no tokens"),
        ("a.bin", "Text in a café, or a Git LFS pointer\n".encode() * 2, "uint16", "is text"),
        ("a.bin.gz", gzip.compress(ids_of(TEXTS).tobytes(), mtime=0), "uint16", "compressed"),
        ("a.bin", llmc(ids_of(TEXTS))[:-2], None, "65 tokens, but its header says 66"),
        ("a.bin", llmc(ids_of(TEXTS), version=2), None, "unknown version"),
        ("a.npy", formats._NPY + b"\1\0", None, "truncated"),
        ("a.npy", np.zeros(3), None, "holds float64"),
        ("a.npy", np.zeros((2, 3), "u2"), None, r"shape \[2, 3\]"),
        ("a.idx", b"", None, "cannot read a.bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_it_should_be_is_refused(name, content, dtype, message):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    with pytest.raises(UserError, match=message):
        tokens_of(name, token_dtype=dtype)


@pytest.mark.parametrize(
    ("name", "place", "filler", "message"),
    [
        ("with_eod.bin", slice(-2, None), b"", "lists 66 tokens, but its .bin has 65"),
        ("with_eod.bin", slice(0, None), b"", "lists 66 tokens, but its .bin has 0"),
        ("with_eod.idx", slice(-8, None), b"", "truncated"),
        ("with_eod.idx", slice(0, 1), b"T", "does not begin as"),
        ("with_eod.idx", slice(17, 18), b"\7", "dtype 7"),
        ("with_eod.idx", slice(70, 78), bytes(8), "do not follow"),
        ("with_eod.idx", slice(-16, -8), bytes(8), "out of order"),
    ],
)
def test_a_damaged_megatron_pair_is_refused(name, place, filler, message):
    path = shutil.copytree(MEGATRON, Path("copy")) / name
    content = bytearray(path.read_bytes())
    content[place] = filler
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        tokens_of("copy/with_eod")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "a.bin", "tokenizer": "bpe"}, "set data.tokenizer to the one"),
        ({"train": "builtin"}, "builtin:code is no file"),
        ({"train": "a.bin", "val": "a.bin"}, "no tokens left"),
    ],
)
def test_settings_that_cannot_train_are_refused(settings, message):
    flat("a.bin", TEXTS)
    with pytest.raises(UserError, match=message):
        tokens_of(**settings)


@pytest.mark.parametrize(("name", "dtype"), [("a.bin", "uint8"), ("a.npy", None)])
def test_a_type_that_cannot_hold_the_vocabulary_is_refused(name, dtype):
    words = {f"w{number}": number for number in range(2000)}
    backend = Tokenizer(models.WordLevel(words, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0").save_pretrained("words")
    np.arange(1024, 1324, dtype="<u2").tofile("a.bin")
    np.save("a.npy", np.arange(300).astype("u1"))
    with pytest.raises(UserError, match="uint8, which cannot hold the tokenizer's 2,000 ids"):
        tokens_of(name, token_dtype=dtype, tokenizer="words")


def test_a_file_of_bytes_need_not_hold_the_end_token(other):
    Path("a.bin").write_bytes(b"The heron")
    assert texts_in(tokens_of("a.bin", token_dtype="uint8", val=other).train["data"]) == [
        "The heron"
    ]


def test_token_files_are_not_taken_for_preference_pairs():
    data = load_config({"data": {"train": flat("a.bin", TEXTS), "token_dtype": "uint16"}}).data
    with pytest.raises(UserError, match="no preference pairs"):
        prepare_corpus(data.model_copy(update={"pairs": True, "tokenizer": "bytes"}))


def test_an_index_that_is_removed_during_a_run_is_named(other, monkeypatch):
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(Path("cache").absolute()))
    store = tokens_of(flat("a.bin", TEXTS), val=other).train["data"]
    shutil.rmtree("cache")
    with pytest.raises(UserError, match="offsets, of the token cache, was removed"):
        store.row(0, 20)


def test_a_run_on_token_files_is_the_run_on_their_text(quick, corpus_file):
    val = write_jsonl(Path("val.jsonl"), TEXTS)
    text = corpus_of(corpus_file, val=val)
    for name, stores in (("train.bin", text.train), ("val.bin", text.val)):
        flat(name, texts_in(stores["data"]))
    common = *(o for o in quick if "vocab_size" not in o), "data.tokenizer=bytes", "train.steps=2"
    moe_train.train(None, *common, f"data.val={val}", "run.dir=text")
    own = "data={train: train.bin, val: val.bin, format: tokens, token_dtype: uint16}"
    run = moe_train.train(None, *common, own, "run.dir=tokens")
    for metric in ("train/loss", "val/loss", "val/bits_per_byte"):
        assert series("tokens", metric) == series("text", metric) != {}
    assert moe_train.evaluate("tokens", data="val.bin")["val/loss"] == run.metrics["val/loss"]
    assert moe_train.describe_data("tokens").forms["train data"] == "flat files of uint16 (1)"
