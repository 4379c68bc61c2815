import math
from pathlib import Path
from unittest.mock import patch

import pytest

import moe_train
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.objectives.causal import Causal
from tests.support.layouts import assert_same_run, copy_until, sampled
from tests.support.mlflow import only_run
from tests.support.ranks import run_ranks
from tests.support.rigging import planted
from tests.support.runs import lines_of, series, status_of
from tests.support.text import write_corpus

SETTINGS = "train.steps=90", "optim.lr=0.01", "checkpoint={every: 20, keep: 9}"


@pytest.fixture(scope="module")
def settings(quick, tmp_path_factory):
    """With enough text that step 70 is in the first epoch."""
    corpus = write_corpus(tmp_path_factory.mktemp("more") / "corpus.jsonl", 300)
    return *quick, *SETTINGS, f"data.train={corpus}"


def rows_of(step, settings):
    data = moe_train.load_config(None, *settings).data
    sampler = Sampler(prepare_corpus(data).train, data, Batching(1, 4, 1), seed=0)
    return {sampler.row(draw)[1] for draw in range(4 * step - 4, 4 * step)}


def train_with_bad_rows(numbers, layout, source, *overrides):
    with planted(numbers):
        size = 2 if "+ep" in layout else 1
        deepspeed = None if layout == "single" else layout.partition("+")[0]
        return moe_train.train(
            source, *overrides, f"train.expert_parallel={size}", deepspeed=deepspeed
        ).dir


def test_a_planted_batch_is_rolled_back_skipped_and_replayed_by_a_resume(settings, capsys):
    bad, clean = rows_of(70, settings), moe_train.train(None, *settings).dir
    own = "recovery.max_rollbacks=2", "log.mlflow=true"
    run = train_with_bad_rows(bad, "single", None, *settings, *own)
    assert "[recovery] 70  WARNING: back to step 60 after a spike" in capsys.readouterr().out
    [rollback] = status_of(run)["rollbacks"]
    assert {row for _, row in rollback["rows"]} == bad | rows_of(69, settings)
    losses, expected = series(run, "train/loss"), series(clean, "train/loss")
    assert [line["step"] for line in lines_of(run) if "train/loss" in line] == list(range(1, 91))
    assert [losses[step] == expected[step] for step in (68, 69)] == [True, False]
    assert max(losses[step] for step in range(60, 91)) < losses[50] + 0.5
    assert series(run, "val/loss")[90] == pytest.approx(series(clean, "val/loss")[90], rel=0.02)
    assert series(run / "abandoned-1", "train/loss")[70] > losses[70] + 2

    client, logged = only_run(f"sqlite:///{run.parent}/mlflow.db")
    sent = {(m.step, m.value) for m in client.get_metric_history(logged.info.run_id, "train/loss")}
    assert sent >= set(losses.items())
    assert logged.data.tags["rollback.1"].startswith("to step 60")

    resumed = train_with_bad_rows(bad, "single", copy_until(run, 40), "log.mlflow=false")
    assert "[recovery]" not in capsys.readouterr().out
    assert_same_run(resumed, run, 0)


@pytest.mark.parametrize("layout", sampled([("zero3",), ("zero2+ep2",)], [("zero2+ep2",)]))
def test_all_ranks_roll_back_together(layout, settings):
    overrides = *settings, "train.steps=73", "recovery.max_rollbacks=1"
    [run, _] = run_ranks(2, train_with_bad_rows, rows_of(70, settings), layout, None, *overrides)
    assert [rollback["to_step"] for rollback in status_of(run)["rollbacks"]] == [60]
    assert status_of(run)["alarms"] == []


def test_without_being_asked_for_a_spike_only_raises_an_alarm(settings):
    status = status_of(train_with_bad_rows(rows_of(70, settings), "single", None, *settings))
    assert (status["rollbacks"], status["alarms"][0]["first_step"]) == ([], 70)


def poisoned(from_call, calls):
    run, made = Causal.loss, []

    def rigged(self, model, batch):
        made.extend([1] * model.training)
        loss, bad = run(self, model, batch), from_call <= len(made) < from_call + calls
        return loss * (math.nan if bad else 1)

    return patch.object(Causal, "loss", rigged)


def test_steps_that_are_not_finite_go_back_to_the_start_if_need_be(quick):
    with poisoned(from_call=3, calls=3):
        run = moe_train.train(None, *quick, "train.steps=8", "recovery.max_rollbacks=1")
    [rollback] = status_of(run.dir)["rollbacks"]
    assert (rollback["at_step"], rollback["to_step"], rollback["skipped_steps"]) == (5, 0, [2, 5])
    assert run.metrics["train/skipped_steps"] == 0
    assert series(run.dir, "train/loss")[1] == series(run.dir / "abandoned-1", "train/loss")[1]
    resumed = moe_train.train(copy_until(run.dir, 0), "log.every=2").dir
    assert status_of(resumed)["rollbacks"] == [rollback]


def test_rollbacks_are_bounded_and_the_report_then_says_why_the_run_failed(quick, capsys):
    own = "train={steps: 20, max_skipped_steps: 6}", "recovery.max_rollbacks=2", "log.report=true"
    with (
        poisoned(from_call=3, calls=99),
        pytest.raises(moe_train.TrainingError, match="6 steps in a row"),
    ):
        moe_train.train(None, *quick, *own, "run.dir=run")
    assert len(status_of("run")["rollbacks"]) == 2
    assert "recovery.max_rollbacks is used up" in capsys.readouterr().out
    assert "<h1>Failed</h1>" in Path("run/report.html").read_text()


def test_skipped_rows_stay_out_of_later_epochs_and_other_rows_keep_their_places(quick):
    data = moe_train.load_config(None, *quick).data
    plain, skipping = (
        Sampler(prepare_corpus(data).train, data, Batching(1, 4, 1), 0) for _ in range(2)
    )
    places = skipping.places(2, 3)
    skipping.skip(places, after_step=2)
    for draw in range(3 * plain.rows):
        was, now = plain.row(draw)[1], skipping.row(draw)[1]
        assert (0, now) not in places if draw >= 8 and (0, was) in places else now == was
