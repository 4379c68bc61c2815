import gzip
import json
import logging
import os
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import moe_train
from moe_train import UserError
from moe_train.config.run_folder import RunFolder
from moe_train.data import builder as building
from moe_train.data import spool
from moe_train.data.readers.builtin import language_reference, library_code
from tests.support.corpora import corpus_of, texts_of
from tests.support.text import documents, write_jsonl


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(folder))
    return folder / "tokens"


def test_about_two_percent_of_the_documents_are_held_out_whole():
    texts = documents(1000)
    corpus = corpus_of(write_jsonl(Path("a.jsonl"), texts))
    train, val = texts_of(corpus, corpus.train), texts_of(corpus, corpus.val)
    assert sorted(train + val) == sorted(texts)
    assert 0.019 < len("".join(val)) / len("".join(texts)) < 0.023


def test_the_cap_limits_what_is_held_out():
    corpus = corpus_of(write_jsonl(Path("a.jsonl"), documents(1000)), val_max_bytes=400)
    assert 400 <= corpus.val["data"].info.bytes < 800


def test_one_long_document_gives_its_tail_from_a_line_start():
    text = "\n".join(documents(500))
    Path("a.txt").write_text(text)
    corpus = corpus_of("a.txt")
    [head], [tail] = texts_of(corpus, corpus.train), texts_of(corpus, corpus.val)
    assert head + tail == text
    assert head.endswith("\n")
    assert 0.019 < len(tail) / len(text) < 0.026


def test_names_encodings_formats_and_order_do_not_change_the_tokens():
    texts = documents(300)
    clean = corpus_of(write_jsonl(Path("clean.jsonl"), texts), tokenizer="bpe", vocab_size=300)
    random.Random(0).shuffle(texts)
    folder = Path("my data [v2]")
    (folder / "sub").mkdir(parents=True)
    (folder / "z.JSON.GZ").write_bytes(gzip.compress(json.dumps(texts[2:]).encode("utf-16")))
    (folder / "sub" / "a (1).TXT").write_bytes(f"\r\n{texts[0]}\r\n\r\n".encode("utf-8-sig"))
    (folder / "b[1].txt").write_text(texts[1])
    for clutter in (".DS_Store", "Thumbs.db", "~$notes.csv", "_common_metadata"):
        (folder / clutter).write_bytes(bytes(9))
    for location in (folder, f"{folder}/**/*", [folder, folder / "b[1].txt"]):
        messy = corpus_of(location, tokenizer="bpe", vocab_size=300)
        assert messy.fingerprint() == clean.fingerprint()


@pytest.mark.parametrize("explicit", [False, True])
def test_validation_text_reaches_neither_training_nor_the_tokenizer(explicit, monkeypatch):
    learnt_from, train_bpe = [], building.train_bpe

    def spy(texts, size):
        learnt_from.extend(texts)
        return train_bpe(learnt_from, size)

    monkeypatch.setattr(building, "train_bpe", spy)
    texts = documents(400)
    sources = {
        "twice": write_jsonl(Path("a.jsonl"), texts * 2),
        "overlapping": write_jsonl(Path("b.jsonl"), texts[::2] + documents(50, seed=1)),
    }
    val = write_jsonl(Path("val.jsonl"), texts[:30]) if explicit else None
    corpus = corpus_of(sources, val=val, tokenizer="bpe", vocab_size=300)
    held, trained = set(texts_of(corpus, corpus.val)), texts_of(corpus, corpus.train)
    assert len(held) >= 5
    assert not held & set(trained)
    assert sorted(learnt_from) == sorted(trained)
    assert held | set(trained) == {*texts, *documents(50, seed=1)}


def test_a_word_that_only_the_held_out_tail_has_gets_no_token():
    Path("a.txt").write_text("\n".join(documents(1500)) + "\n" + " zqxj" * 300)
    corpus = corpus_of("a.txt", tokenizer="bpe", vocab_size=400)
    assert " zqxj" * 300 in texts_of(corpus, corpus.val)[0]
    assert len(corpus.tokenizer.encode(" heron")) == 1
    assert len(corpus.tokenizer.encode(" zqxj")) == 5


def test_cutting_a_long_document_into_pieces_changes_no_token(monkeypatch):
    monkeypatch.setattr(spool, "_PIECE_BYTES", 64)
    Path("a.txt").write_text("\n\n    ".join(documents(200)))
    corpus = corpus_of("a.txt", tokenizer="bpe", vocab_size=350)
    [text] = texts_of(corpus, corpus.train)
    assert corpus.train["data"].tokens[1:].tolist() == corpus.tokenizer.encode(text)


def test_text_with_no_spaces_is_cut_between_characters(monkeypatch):
    monkeypatch.setattr(spool, "_PIECE_BYTES", 64)
    Path("a.txt").write_text("東京🙂" * 500)
    corpus = corpus_of("a.txt")
    assert "".join(texts_of(corpus, corpus.train) + texts_of(corpus, corpus.val)) == "東京🙂" * 500


def test_byte_tokens_are_the_bytes_even_of_a_special_tokens_name():
    text = "é<|endoftext|>\tx"
    Path("val.txt").write_text(text)
    corpus = corpus_of(write_jsonl(Path("a.jsonl"), documents(9)), val="val.txt")
    assert corpus.val["data"].tokens.tolist() == [256, *text.encode()]


def test_a_transformers_tokenizer_brings_its_own_ids():
    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "tide": 70_000}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained("words")
    Path("val.txt").write_text("Every tide")
    corpus = corpus_of(write_jsonl(Path("a.jsonl"), documents(9)), val="val.txt", tokenizer="words")
    assert corpus.val["data"].tokens.tolist() == [1, 0, 70_000]
    assert corpus.val["data"].info.end_id == 2


def test_the_cache_serves_the_same_content_and_notices_an_edit(cache):
    first = corpus_of(write_jsonl(Path("a.jsonl"), documents(50)))
    assert corpus_of(Path("a.jsonl").rename("b.jsonl")).fingerprint() == first.fingerprint()
    assert len([*cache.glob("*/index.json")]) == 1
    stat = Path("b.jsonl").stat()
    Path("b.jsonl").write_text(Path("b.jsonl").read_text().replace("heron", "egret"))
    os.utime("b.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert corpus_of("b.jsonl").fingerprint() != first.fingerprint()


@pytest.mark.parametrize("name", ["0.tokens", "0.offsets", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_a_truncated_or_zeroed_cache_is_made_again_with_a_warning(name, filler, cache, caplog):
    corpus = corpus_of(write_jsonl(Path("a.jsonl"), documents(50)))
    expected, path = texts_of(corpus, corpus.train), next(cache.rglob(name))
    content = path.read_bytes()
    kept = len(content) // 2
    path.write_bytes(content[:kept] + filler * (len(content) - kept))
    corpus = corpus_of("a.jsonl")
    assert texts_of(corpus, corpus.train) == expected
    assert "damaged" in caplog.text


@pytest.mark.parametrize("folder", ["corpus/run", "corpus/deeper/run"])
def test_a_run_inside_its_corpus_does_not_read_its_own_files(folder, quick):
    Path("corpus").mkdir()
    write_jsonl(Path("corpus/a.jsonl"), documents(50))
    before = corpus_of("corpus").fingerprint()
    own = "data.train=corpus", f"run.dir={folder}", "log.report=true", "dynamics.enabled=true"
    for steps in (2, 3):
        assert moe_train.train(None, *quick, *own, f"train.steps={steps}").step == steps
    assert corpus_of("corpus").fingerprint() == corpus_of("corpus/**/*").fingerprint() == before


def test_a_runs_answers_and_samples_are_no_part_of_a_corpus_around_it():
    run = RunFolder(Path("corpus"))
    for folder in run.answers, run.samples:
        folder.mkdir(parents=True)
    write_jsonl(run.samples / "my-own.jsonl", documents(50))
    before = corpus_of("corpus").fingerprint()
    run.config.touch()
    run.record.touch()
    for path in run.answer_file(0), run.sample_file(1):
        write_jsonl(path, ["a held-out prompt"])
    assert corpus_of("corpus").fingerprint() == corpus_of("corpus/**/*").fingerprint() == before


def test_empty_rows_are_counted_on_every_run(caplog):
    write_jsonl(Path("a.jsonl"), [*documents(50), "", None, " \n"])
    with caplog.at_level(logging.WARNING):
        corpus_of("a.jsonl"), corpus_of("a.jsonl")
    assert caplog.text.count("3 empty document(s) are left out") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "blank.txt"}, "blank.txt holds no text"),
        ({"train": "empty"}, "empty holds no files"),
        ({"train": "data/missing.txt"}, "no file, folder or glob matches data/missing.txt"),
        ({"train": "*.parquet"}, "no file, folder or glob matches"),
        ({"train": "a.txt", "val": "a.txt"}, "no text left to train on"),
        ({"train": "a.txt", "tokenizer": "empty"}, "data.tokenizer must be bpe, bytes"),
    ],
)
def test_a_corpus_that_cannot_train_is_refused(settings, message):
    Path("blank.txt").write_text("\n \n")
    Path("a.txt").write_text("some text")
    Path("empty").mkdir()
    with pytest.raises(UserError, match=message):
        corpus_of(**settings)


def test_the_builtin_corpus_is_the_library_without_tests_and_repeats_no_paragraph():
    code = list(library_code())
    assert Path(json.__file__).read_text() in code
    assert 8e6 < sum(map(len, code)) < 16e6
    owners = {}
    for number, topic in enumerate(language_reference()):
        for paragraph in topic.split("\n\n"):
            assert len(paragraph) <= 45 or owners.setdefault(paragraph, number) == number
    assert len(owners) > 1000
