"""A run is held to the teacher or the reference that it began with."""

import json
import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train import UserError
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until
from tests.support.pairs import dpo_settings, pairs
from tests.support.runs import series


def dpo_with_bias_rate(rate, tuning):
    """Return a run of one step in which only the selection bias can move."""
    model = f"model.pretrained={saved('deepseek_v3')}", f"balance.bias_rate={rate}"
    steps = "train={steps: 1, lora: {rank: 2}}", "optim.lr=0", "eval.every=1"
    return moe_train.train(None, *tuning, *model, *steps, *dpo_settings(pairs(20), pairs(6, 1))).dir


def test_a_copy_stays_the_reference_when_the_model_no_longer_moves(tuning):
    run = dpo_with_bias_rate(0.2, tuning)
    moe_train.train(run, "balance.bias_rate=0", "train.steps=2")
    rewards = series(run, "val/reward_chosen")
    assert rewards[1] != 0
    assert rewards[2] == pytest.approx(rewards[1], abs=1e-7)


def test_a_model_that_is_its_own_reference_may_not_begin_to_move(tuning):
    run = dpo_with_bias_rate(0, tuning)
    with pytest.raises(UserError, match=r"reference is its own model .* balance\.bias_rate"):
        moe_train.train(run, "balance.bias_rate=0.2", "train.steps=2")


def test_a_teachers_settings_are_pinned_with_its_weights(tuning):
    config = shutil.copytree(saved("llama"), Path("teacher")) / "config.json"
    student = f"model.pretrained={saved('qwen3')}", "train.steps=2", "checkpoint.every=1"
    run = moe_train.train(
        None, *tuning, *student, "objective={name: distill, teacher: teacher}"
    ).dir
    stated = json.loads(config.read_text())
    config.write_text(json.dumps(stated | {"transformers_version": "9.9.9"}))
    assert_same_run(moe_train.train(copy_until(run, 1)).dir, run)
    config.write_text(json.dumps(stated | {"rms_norm_eps": 0.5}))
    with pytest.raises(UserError, match=r"teacher has other settings \(rms_norm_eps\)"):
        moe_train.train(run, "train.steps=3")


def test_a_teacher_that_has_trained_on_teaches_as_it_was_also_with_other_validation(
    quick, finished_run
):
    teacher = shutil.copytree(finished_run.dir, Path("teacher"))
    tokenizer = teacher / "checkpoints/step-000006/tokenizer"
    Path("first.txt").write_text("The first held-out text.")
    Path("second.txt").write_text("Another text, which is also held out.")
    student = [setting for setting in quick if "vocab_size" not in setting]
    student += [f"data={{tokenizer: {tokenizer}, val: first.txt}}", "checkpoint.every=1"]
    distil = "objective={name: distill, teacher: teacher}"
    run = moe_train.train(None, *student, distil, "train.steps=2").dir
    moe_train.train(teacher, "train.steps=7")
    resumed = moe_train.train(copy_until(run, 1), "data.val=second.txt").dir
    assert series(resumed, "train/kl")[2] == series(run, "train/kl")[2]
