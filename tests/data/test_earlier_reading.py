"""reading-1 is a released run with its cache, so never regenerate it.

That release trained on turns of weight 0, which are now only context. The run stopped at step 2,
and `expected.json` has the losses with which that release went on.
"""

import json
import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train import UserError
from tests.support.runs import REPOSITORY, series


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    shutil.copytree(REPOSITORY / "tests/fixtures/reading-1", Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(Path("cache").absolute()))
    return next(Path("cache/tokens").iterdir())


def trained_share(*settings):
    return moe_train.describe_data("run/config.yaml", *settings).sources[0].trained


def test_a_run_keeps_its_tokens_through_every_resume_and_a_new_run_is_not_given_them(caplog):
    moe_train.train("run/config.yaml", "train.steps=4")
    expected = json.loads(Path("expected.json").read_text())["losses"]
    assert list(series("run", "train/loss").values()) == pytest.approx(expected, rel=1e-5)
    assert "It keeps the tokens that it had" in caplog.text
    run = moe_train.train("run/config.yaml", "train.steps=5")
    assert moe_train.evaluate("run")["val/loss"] == pytest.approx(run.metrics["val/loss"])
    assert trained_share("run.dir=new") < 0.5 * trained_share()


@pytest.mark.parametrize("loss", ["removed", "damaged"])
def test_without_them_it_stops_and_the_way_on_that_it_names_works(stored, loss):
    if loss == "removed":
        shutil.rmtree(stored)
    else:
        (stored / "0.trained").write_bytes(bytes((stored / "0.trained").stat().st_size))
    before = Path("run/metrics.jsonl").read_bytes()
    with pytest.raises(UserError, match=r"began under an earlier.*MOE_TRAIN_CACHE.*run.init_from"):
        moe_train.train("run/config.yaml", "train.steps=4")
    assert Path("run/metrics.jsonl").read_bytes() == before
    assert moe_train.train("run/config.yaml", "run={dir: new, init_from: run}").step == 2


def test_other_data_is_refused_as_ever():
    Path("other.jsonl").write_text(Path("chats.jsonl").read_text().replace("So?", "And?"))
    with pytest.raises(UserError, match=r"since these differ: data\.train"):
        moe_train.train("run/config.yaml", "train.steps=4", "data.train=other.jsonl")
