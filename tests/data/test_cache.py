"""What a start reads and tokenises again, and what it does not."""

import json
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from moe_train import UserError
from moe_train.data import cache as caching
from moe_train.data import journal, source_text, spans, spool, writer
from moe_train.data.stamps import Stamp
from tests.support.corpora import corpus_of, texts_of
from tests.support.text import documents, write_jsonl


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(folder))
    return folder / "tokens"


@pytest.fixture
def hashed(monkeypatch):
    """The large files that were hashed."""
    paths, sha256 = [], caching.sha256

    def spy(path):
        if path.stat().st_size > 2**16:
            paths.append(path.name)
        return sha256(path)

    monkeypatch.setattr(caching, "sha256", spy)
    return paths


def test_a_later_start_reads_no_large_file_but_notices_an_edit_that_keeps_size_and_time(hashed):
    path = write_jsonl(Path("a.jsonl"), documents(1000))
    corpus_of(path)
    time.sleep(0.03)  # for the file system's clock to tick
    corpus_of(path)
    hashed.clear()
    corpus_of(path)
    assert hashed == []
    stat = path.stat()
    path.write_text(path.read_text().replace("heron", "egret"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    time.sleep(0.03)
    corpus = corpus_of(path)
    assert "egret" in "".join(texts_of(corpus, corpus.train))


def test_a_file_written_within_a_tick_of_a_coarse_clock_is_not_known_by_its_stamp(monkeypatch):
    path, second = Path("a.bin"), int(time.time()) * 10**9
    monkeypatch.setattr(caching, "stamp_of", lambda _: Stamp("a.bin", 1, 10**5, second, second))
    hashes = set()
    for content in (b"a", b"b"):
        path.write_bytes(content * 10**5)
        hashes.add(caching.content_hash(path))
    assert len(hashes) == 2


def test_a_cache_that_takes_no_hashes_still_serves_and_says_so(cache, caplog):
    path = write_jsonl(Path("a.jsonl"), documents(1000))
    cache.mkdir()
    (cache / "values").touch()
    time.sleep(0.03)
    assert corpus_of(path).fingerprint() == corpus_of(path).fingerprint()
    assert caplog.text.count("each start reads again") == 1


@pytest.fixture
def work(monkeypatch):
    """The sources that were read, and the texts that were tokenised."""
    done, read, encode = SimpleNamespace(read=[], encoded=[]), source_text._read, writer.encode

    def reading(source, folder):
        done.read.append(source.label)
        return read(source, folder)

    def encoding(tokenizer, texts, keep):
        done.encoded += texts
        return encode(tokenizer, texts, keep)

    monkeypatch.setattr(source_text, "_read", reading)
    monkeypatch.setattr(writer, "encode", encoding)
    return done


def afresh(monkeypatch, *arguments, **settings):
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(Path("fresh").absolute()))
    return corpus_of(*arguments, **settings)


def test_only_the_source_that_changed_is_read_and_tokenised_again(work):
    sources = {name: write_jsonl(Path(f"{name}.jsonl"), documents(99, name)) for name in "ab"}
    corpus_of(sources)
    write_jsonl(sources["b"], changed := documents(50, "c"))
    work.read, work.encoded = [], []
    corpus_of(sources)
    assert (work.read, sorted(work.encoded)) == (["b.jsonl"], sorted(changed))


def test_other_validation_text_keeps_the_trained_vocabulary_and_the_training_tokens(work):
    train = write_jsonl(Path("a.jsonl"), documents(99))
    bpe = {"tokenizer": "bpe", "vocab_size": 300}
    corpus_of(train, val=write_jsonl(Path("b.jsonl"), ["one"]), **bpe)
    work.read, work.encoded = [], []
    corpus_of(train, val=write_jsonl(Path("c.jsonl"), ["two"]), **bpe)
    assert (work.read, work.encoded) == (["c.jsonl"], ["two"])


def test_a_cached_source_still_gives_up_what_a_new_one_holds_out():
    texts = documents(200)
    alone = corpus_of({"a": write_jsonl(Path("a.jsonl"), texts)}, val_fraction=0.2)
    overlap = write_jsonl(Path("b.jsonl"), texts_of(alone, alone.train)[:100])
    corpus = corpus_of({"a": "a.jsonl", "b": overlap}, val_fraction=0.2)
    held, trained = texts_of(corpus, corpus.val), texts_of(corpus, corpus.train)
    assert set(trained) == set(texts) - set(held) < set(texts_of(alone, alone.train))


def write_rows(chats, ending=""):
    texts = [*documents(150), *(f"{n} <|endoftext|>{ending}" for n in range(20)), "long " * 400]
    turns = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": "Yes."}]
    rows = [{"text": text} for text in texts] + [{"messages": turns}] * chats
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("chats", [0, 1])
@pytest.mark.parametrize("cut_short", [False, True])
def test_an_interrupted_build_goes_on_to_the_same_store(chats, cut_short, work, cache, monkeypatch):
    write_rows(chats, ending=" is a token")
    monkeypatch.setattr(spool, "_PIECE_BYTES", 64)
    monkeypatch.setattr(writer, "_BATCH_CHARS", 500)
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    encode = writer.encode

    def interrupted(*arguments):
        if len(work.encoded) > 250:
            raise KeyboardInterrupt
        return encode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "encode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            corpus_of("a.jsonl")
    [tokens] = cache.glob("parts/*.partial/0.tokens")
    tokens.write_bytes(b"" if cut_short else tokens.read_bytes() + b"after the last save")
    work.encoded = []
    corpus, resumed = corpus_of("a.jsonl"), len(work.encoded)
    assert work.read == ["a.jsonl"]
    assert not [*cache.rglob("*.partial"), *cache.rglob("text")]
    work.encoded = []
    assert corpus.train["data"].info == afresh(monkeypatch, "a.jsonl").train["data"].info
    assert len(work.encoded) - resumed in ([0] if cut_short else range(250, 270))
    [ours], [theirs] = (root.glob("*/index.json") for root in (cache, Path("fresh/tokens")))
    assert json.loads(ours.read_text())["notes"] == json.loads(theirs.read_text())["notes"] != []


def with_another_digit(content):
    """Valid JSON stays valid. In other files it changes the first byte."""
    number = re.search(rb"(?<=[:\[ ])[1-8]", content)
    at = number.start() if number else 0
    return content[:at] + bytes([content[at] + 1 & 255]) + content[at + 1 :] if content else b"x"


DAMAGE = {
    "missing": Path.unlink,
    "other JSON": lambda path: path.write_bytes(b"[]"),
    "another digit": lambda path: path.write_bytes(with_another_digit(path.read_bytes())),
}


def served(corpus):
    stores = [*corpus.train.values(), *corpus.val.values()]
    pieces = [piece for store in stores for piece in store.row(0, 10**4)]
    sizes = [store.scored_bytes(10**4) for store in corpus.val.values()]
    return [(piece.ids.tolist(), piece.targets.tolist()) for piece in pieces], sizes


@pytest.mark.parametrize(
    "damage", ["another digit", *(pytest.param(d, marks=pytest.mark.matrix) for d in [*DAMAGE][:2])]
)
def test_whichever_file_of_the_cache_is_damaged_the_same_tokens_are_served(damage, cache):
    write_rows(chats=1)
    np.save("b.npy", np.array([id_ for text in documents(9, 1) for id_ in (*text.encode(), 256)]))
    sources = {"text": "a.jsonl", "tokens": "b.npy"}
    expected = served(corpus_of(sources))
    paths = [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert len(paths) > 20
    for path in paths:
        DAMAGE[damage](path)
        assert served(corpus_of(sources)) == expected, path


@pytest.mark.parametrize("name", ["0.journal", "0.tokens", "text", "spans"])
def test_a_damaged_file_of_an_interrupted_build_is_made_again(name, cache, monkeypatch):
    write_rows(chats=0)
    monkeypatch.setattr(writer, "_BATCH_CHARS", 500)
    monkeypatch.setattr(journal, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(writer, "with_hash", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            corpus_of("a.jsonl")
    [path] = (path for path in cache.rglob(name) if ".partial" in str(path))
    DAMAGE["another digit"](path)
    assert served(corpus_of("a.jsonl")) == served(afresh(monkeypatch, "a.jsonl"))


def test_refused_input_leaves_no_text_in_the_cache(cache):
    Path("b.jsonl").write_text('{"text": "a"}\n{"text": \n')
    with pytest.raises(UserError, match="line 2"):
        corpus_of({"a": write_jsonl(Path("a.jsonl"), documents(9)), "b": "b.jsonl"})
    assert not [*cache.rglob("*.partial")]


# Checkpoints record these. They are from the version that held every list in memory.
RELEASED = {
    "documents": "1970ed43456c4d84d8f394b95a357918",
    "tails": "784498cbdb4e853cf5f73ba7f074373b",
    "val": "92836ef4b2a746724039e9d57340f820",
    "chats": "d0c078cc4c429d7445db30cacd2c042b",
    "bits": "1a932518f2614546838261c5318e1d07",
}


def released_settings(name):
    texts = documents(300)
    write_rows(chats=2)
    Path("c.txt").write_text("\n".join(texts))
    copies = write_jsonl(Path("b.jsonl"), texts * 2 + texts[:1] * 30)
    return {
        "documents": {"train": {"b": copies, "d": write_jsonl(Path("d.jsonl"), texts[::3])}},
        "tails": {"train": {"c": "c.txt", "e": ["c.txt", copies]}, "tokenizer": "bpe"},
        "val": {"train": copies, "val": write_jsonl(Path("d.jsonl"), texts[:20] * 2)},
        "chats": {"train": "a.jsonl", "keep_special_tokens": True},
        "bits": {"train": ["c.txt", copies], "tokenizer": "bits"},
    }[name]


@pytest.mark.parametrize("name", RELEASED)
def test_lists_of_many_blocks_give_the_fingerprints_of_released_runs(name, monkeypatch):
    monkeypatch.setattr(spans, "_BLOCK_SPANS", 7)
    assert corpus_of(**released_settings(name)).fingerprint() == RELEASED[name]
