"""What a start reads and tokenises again, and what it does not."""

import os
import time
from pathlib import Path

import pytest

from moe_train.data import cache as caching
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
