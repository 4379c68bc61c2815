"""Which checkpoints a run keeps, when it stops early, and starting from another run."""

import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train import UserError
from moe_train.training.callbacks.evaluation import Evaluation
from tests.support.layouts import copy_until
from tests.support.models import assert_close
from tests.support.runs import series
from tests.support.text import write_corpus


def kept(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/*"))


@pytest.fixture
def scripted(monkeypatch):
    """Makes the validation loss after step n the n-th of the given values."""

    def script(*losses):
        def metrics(_evaluation, step, _batching):
            names = "val/loss", "val/perplexity", "val/bits_per_byte"
            return dict.fromkeys(names, losses[step - 1])

        monkeypatch.setattr(Evaluation, "measure", metrics)

    return script


@pytest.mark.parametrize(("keep_best", "expected"), [(True, [3, 6, 8]), (False, [6, 8])])
def test_the_best_step_is_kept_beside_the_last_ones(quick, scripted, keep_best, expected):
    scripted(5, 4, 1, 3, 2, 2, 2, 2)
    settings = f"checkpoint={{every: 2, keep: 2, keep_best: {keep_best}}}"
    run = moe_train.train(None, *quick, "train.steps=8", "eval.every=1", settings)
    assert kept(run.dir) == expected


def test_a_run_stops_when_it_has_stalled_and_a_resume_remembers_that(quick, scripted, capsys):
    scripted(5, 4, 3.97, 3.94, 3.91, 1, 1, 1, 1)
    settings = "train.steps=9", "eval={every: 1, patience: 3, min_delta: 0.1}", "checkpoint.every=2"
    run = moe_train.train(None, *quick, *settings)
    assert (run.step, kept(run.dir)) == (5, [2, 4, 5])
    assert "at step 5: no improvement in 3 validation(s)" in capsys.readouterr().out
    assert moe_train.train(copy_until(run.dir, 4)).step == 5
    assert moe_train.train(run.dir / "config.yaml").step == 5
    assert moe_train.train(run.dir / "config.yaml", "eval.patience=9").step == 9


@pytest.mark.parametrize(("minutes", "expected"), [(1e-9, [3, 4, 5]), (600, [5])])
def test_the_clock_can_ask_for_checkpoints(quick, minutes, expected):
    assert (
        kept(moe_train.train(None, *quick, f"checkpoint.every_minutes={minutes}").dir) == expected
    )


def test_a_new_run_starts_from_another_runs_weights_sizes_and_tokenizer(finished_run):
    origin = shutil.copytree(finished_run.dir, Path("origin"))
    data = f"data={{train: {write_corpus(Path('other.jsonl'), seed=5)}, seq_len: 16}}"
    settings = "run.init_from=origin", data, "train.steps=1", "log.mlflow=false", "optim.lr=0"
    run = moe_train.train(None, *settings)
    weights = (
        dict(moe_train.load_model(f, merge=True).named_parameters()) for f in (run.dir, origin)
    )
    assert_close(*weights, 0)
    tokenizers = [moe_train.load_tokenizer(folder).get_vocab() for folder in (run.dir, origin)]
    assert tokenizers[0] == tokenizers[1]
    with pytest.raises(UserError, match=r"model.layers is 3, but the checkpoint .* says 2"):
        moe_train.train(None, *settings, "model.layers=3")

    assert moe_train.plan(None, *settings).total_parameters == 18_160

    shutil.rmtree(origin)
    assert moe_train.evaluate(run.dir)["val/loss"] == run.metrics["val/loss"]
    moe_train.train(run.dir / "config.yaml", "train.steps=2")
    assert list(series(run.dir, "train/loss")) == [1, 2]
