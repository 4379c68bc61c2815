"""reading-3 is a released run with its cache, so never regenerate it.

That release read every file of a folder, took a row's text before its conversation, and trained on
a token file's tail if another source had the file too. The run stopped at step 2. `expected.json`
has the losses with which that release went on, and its fingerprints of some other data.
"""

import json
import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train.checkpoint.run_corpus import corpus_of_run
from moe_train.config.data import DataConfig
from moe_train.data.corpus import prepare_corpus
from moe_train.data.tokenizer import named_tokenizer
from tests.support.runs import REPOSITORY, series

FIXTURE = REPOSITORY / "tests/fixtures/reading-3"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _stored(monkeypatch):
    shutil.copytree(FIXTURE, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(Path("cache").absolute()))


def test_a_run_on_a_folder_and_token_files_keeps_its_tokens_through_every_resume(caplog):
    for steps in (3, 4):
        run = moe_train.train("run/config.yaml", f"train.steps={steps}")
    assert list(series("run", "train/loss").values()) == pytest.approx(EXPECTED["losses"], rel=1e-5)
    assert run.metrics["val/loss"] == pytest.approx(EXPECTED["val/loss"], rel=1e-5)
    assert caplog.text.count("It keeps the tokens that it had") == 2


@pytest.mark.parametrize("case", EXPECTED["corpora"])
def test_which_files_and_documents_a_run_had_is_found_again_without_the_cache(case):
    shutil.rmtree("cache")
    settings, fingerprint = EXPECTED["corpora"][case]
    data, tokenizer = DataConfig.model_validate(settings), named_tokenizer("bytes")
    corpus = corpus_of_run(data, tokenizer, {"reading": 3, "corpus": fingerprint})
    assert (corpus.fingerprint(), corpus.reading) == (fingerprint, 3)
    if case != "a split on a file":
        assert prepare_corpus(data, tokenizer).fingerprint() != fingerprint
