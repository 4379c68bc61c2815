"""A run that samples goes on: after a failed validation, with another one, forked, rolled back."""

import math
import os
from pathlib import Path

import pytest

import moe_train
from moe_train.errors import UserError
from tests.support.families import saved
from tests.support.layouts import sampled, train_on
from tests.support.prompts import (
    PLAIN_SGD,
    grpo_settings,
    low_ids,
    named,
    samples_of,
    sampling_settings,
)
from tests.support.quizzes import FAILING_STEP
from tests.support.runs import series, status_of

EVERY_STEP = "eval.every=1", "checkpoint={every: 1, keep: 1}", "run.dir=run"


def best_at_two(completion_ids, line, trainer_state, **columns):
    """As `low_ids`, except on the held-out rows, where it fails at the step in the environment."""
    step = trainer_state.global_step
    if line[0] < 1000:
        return low_ids(completion_ids)
    return [-abs(step - 2) / (os.environ.get(FAILING_STEP) != str(step))] * len(line)


def lower_and_best_at_five(completions, trainer_state, **columns):
    return [-10 - abs(trainer_state.global_step - 5)] * len(completions)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def test_a_validation_that_is_made_up_for_counts_for_the_best_checkpoint(monkeypatch):
    settings = *grpo_settings(best_at_two), *EVERY_STEP
    monkeypatch.setenv(FAILING_STEP, "2")
    with pytest.raises(UserError, match="Step 2 is saved"):
        moe_train.train(None, *settings)
    monkeypatch.delenv(FAILING_STEP)
    assert saved_steps(moe_train.train(None, *settings).dir) == [2, 4]


@pytest.mark.parametrize("key", ["objective.reward", "eval.reward"])
def test_under_another_reward_the_best_is_chosen_anew_and_the_old_one_stays(key, capsys):
    moe_train.train(None, *grpo_settings(best_at_two), *EVERY_STEP, "train.steps=3")
    capsys.readouterr()
    other = f"{key}={named(lower_and_best_at_five)}"
    assert moe_train.train("run", other, "train.steps=7", "eval.patience=3").step == 7
    assert saved_steps("run") == [2, 3, 5, 7]  # a run keeps the step at which it had finished
    assert "reward at step 0" not in capsys.readouterr().out


def test_a_change_that_a_resume_refuses_is_referred_to_init_from():
    run = moe_train.train(None, *grpo_settings(), "train.steps=1", "data.seq_len=16").dir
    for change in ("train.batch_size=2", "objective.max_new_tokens=20"):
        with pytest.raises(UserError, match=r" run\.init_from$"):
            moe_train.train(run, "train.steps=2", change)


def test_samples_are_saved_if_a_later_update_is_logged_and_a_fork_has_them():
    own = "objective.updates=2", "log.every=4", "train.steps=8", "checkpoint={every: 5, keep: 2}"
    run = moe_train.train(None, *grpo_settings(), *own).dir
    assert list(samples_of(run)) == [3, 7]
    fork = moe_train.train(None, f"run.fork_from={run}/checkpoints/step-000005").dir
    assert samples_of(fork) == samples_of(run)


class Poison(moe_train.Callback):
    """Makes the logits NaN after the third update, until the run is rolled back."""

    steps_taken = 0
    hook = None

    def on_step(self, run, result):
        self.steps_taken += 1
        if self.steps_taken == 3:
            with run.model() as model:
                self.hook = model.model.norm.register_forward_hook(lambda *x: x[2] * math.nan)

    def restore(self, state):
        self.hook.remove()


def poisoned(job):
    teacher = f"objective={{name: distill, teacher: {saved('olmoe')}, on_policy: true}}"
    settings = grpo_settings() if job == "grpo" else (*sampling_settings(), teacher)
    own = "eval.every=3", "checkpoint={every: 1, keep: 9}", f"train.callbacks=[{__name__}:Poison]"
    return *settings, *PLAIN_SGD, *own


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [("grpo", "single"), ("distill", "single"), ("grpo", "zero3"), ("distill", "fsdp")],
        [("grpo", "single"), ("distill", "single")],
    ),
)
def test_a_model_that_can_no_longer_sample_is_rolled_back(job, layout):
    run = train_on(layout, 2, None, *poisoned(job), "recovery.max_rollbacks=1")
    [rollback] = status_of(run)["rollbacks"]
    assert (rollback["at_step"], rollback["to_step"]) == (4, 1)
    assert [math.isfinite(loss) for loss in series(run, "val/loss").values()] == [True] * 3


def test_without_rollbacks_it_stops_and_says_why():
    with pytest.raises(UserError, match=r"not finite: its weights have diverged.*fp32$"):
        moe_train.train(None, *poisoned("grpo"))
