"""Runs that learn from their own samples: on every layout, resumed, and when a reward fails."""

import json
import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train.errors import UserError
from moe_train.training.on_policy import source
from tests.families import tiny
from tests.support import prompts as rewards
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.prompts import (
    PLAIN_SGD,
    grpo_settings,
    samples_of,
    sampling_settings,
    terse,
)
from tests.support.quizzes import FAILING_STEP, answers_of
from tests.support.runs import repeatable_lines, series, status_of

LAYOUTS = "ddp", "fsdp", "zero1", "zero2", "zero3", "zero2+ep2", "zero3+ep2", "fsdp+ep2"
JOBS = {
    # Ranks then have unequal numbers of micro-batches, and in some steps one has none.
    "full": ("objective.updates=2", "train.micro_batch_size=1", "data.seq_len=16"),
    "lora": ("objective={updates: 2, kl: 0.5, loss: gspo}", "train.lora.rank=2"),
    "recomputed": ("train.activation_checkpointing=true", "balance.load=0.01"),
}


def settings_of(job):
    if job == "distill":
        own = f"objective={{name: distill, teacher: {saved('olmoe')}, on_policy: true, samples: 2}}"
        return *sampling_settings(), *PLAIN_SGD, own
    if job == "hybrid":
        own = "objective.updates=2", "optim.lr=0.01"  # its gradients are large
        return *grpo_settings(model=tiny.saved("qwen3_5_moe")), *PLAIN_SGD, *own
    return *grpo_settings(rewards.mixed_signal), *PLAIN_SGD, *JOBS[job]


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [("full", layout) for layout in LAYOUTS]
        + [(job, layout) for job in ("lora", "distill") for layout in ("zero3", "fsdp+ep2")]
        + [("recomputed", "fsdp"), ("hybrid", "zero3")],
        [("full", "zero3+ep2")],
    ),
)
def test_ranks_sample_the_same_tokens_and_take_the_same_steps_as_one_process(job, layout):
    expected, actual = (train_on(name, 2, None, *settings_of(job)) for name in ("single", layout))
    assert len(samples_of(expected)[1]) >= 8
    assert samples_of(actual) == samples_of(expected)
    assert min(series(expected, "grad/total").values()) > 0
    assert_same_run(actual, expected)


@pytest.mark.parametrize("step", [2, 3])
def test_a_resume_is_exact_between_two_updates_and_between_two_batches(step):
    own = "objective.updates=3", "train.steps=6", "checkpoint={every: 1, keep: 9}", "optim.lr=0.01"
    run = moe_train.train(None, *grpo_settings(rewards.mixed_signal), *own).dir
    assert series(run, "rl/clipped")[3] > 0
    assert (run / f"checkpoints/step-{step:06d}/batch.safetensors").exists() == (step == 2)
    resumed = moe_train.train(copy_until(run, step)).dir
    assert repeatable_lines(resumed) == repeatable_lines(run)
    assert samples_of(resumed) == samples_of(run)


@pytest.mark.matrix
@pytest.mark.parametrize(("first", "then"), [("zero2", "single"), ("single", "fsdp")])
def test_another_layout_resumes_between_two_updates(first, then):
    run = train_on(first, 2, None, *settings_of("full"), "checkpoint={every: 1, keep: 9}")
    assert_same_run(train_on(then, 2, copy_until(run, 1)), run)


def test_the_reward_rises_on_held_out_prompts_and_eval_gives_the_same():
    own = "optim={lr: 0.03, schedule: constant}", "train.steps=20", "objective.samples=8"
    run = moe_train.train(None, *grpo_settings(), *own)
    sampled_rewards = list(series(run.dir, "train/reward").values())
    assert sampled_rewards[0] < 0.5
    assert sampled_rewards[-1] > 0.8
    assert run.metrics["val/reward"] == -run.metrics["val/loss"] > series(run.dir, "val/reward")[0]
    assert moe_train.evaluate(run.dir)["val/reward"] == run.metrics["val/reward"]
    assert [answer["prompt"] for answer in answers_of(run.dir)[20]] == [
        answer["prompt"] for answer in answers_of(run.dir)[0]
    ]
    assert moe_train.evaluate(run.dir, reward=rewards.constant)["val/answers"] == 3
    assert moe_train.generate(run.dir, "12", max_new_tokens=2).startswith("12")


def test_samples_without_a_signal_are_not_computed_and_change_no_step(monkeypatch):
    settings = *grpo_settings(rewards.mixed_signal), *PLAIN_SGD
    sparing = moe_train.train(None, *settings)
    monkeypatch.setattr(source, "_with_advantage", dict)
    whole = moe_train.train(None, *settings)
    assert sparing.metrics["train/tokens"] < 0.7 * whole.metrics["train/tokens"]
    for name in ("train/loss", "grad/total", "grad/router"):
        assert series(sparing.dir, name) == pytest.approx(series(whole.dir, name), abs=1e-6)


@pytest.mark.parametrize("setting", ["balance.load=0.01", "objective.kl=0.1"])
def test_they_are_computed_when_another_loss_needs_them(setting):
    run = moe_train.train(None, *grpo_settings(rewards.constant), "train.steps=1", setting)
    assert run.metrics["train/tokens"] > 12


def test_a_reward_without_a_signal_moves_no_weight_and_raises_only_its_own_alarm():
    run = moe_train.train(None, *grpo_settings(rewards.constant), "train.steps=22")
    assert set(series(run.dir, "grad/total").values()) == {0}
    [alarm] = status_of(run.dir)["alarms"]
    assert (alarm["kind"], alarm["first_step"]) == ("no_signal", 1)
    assert "the step's mean is 0.1" in alarm["finding"]
    assert "samples folder" in alarm["remedy"]


@pytest.mark.parametrize("layout", sampled([("single",), ("zero3",)], [("single",)]))
def test_a_reward_that_fails_names_its_row_after_a_save_and_the_run_goes_on(layout, monkeypatch):
    settings = *grpo_settings(rewards.flaky), *PLAIN_SGD
    unbroken = train_on("single", 2, None, *settings)
    monkeypatch.setenv(FAILING_STEP, "2")
    cause = r"prompts.jsonl.{1,7}\d*[13579]: the reward .*ZeroDivisionError.*Step 2 is saved"
    with pytest.raises(Exception, match=cause):
        train_on(layout, 2, None, *settings, "run.dir=broken")
    assert [path.name for path in Path("broken/checkpoints").iterdir()] == ["step-000002"]
    monkeypatch.delenv(FAILING_STEP)
    assert_same_run(train_on(layout, 2, None, *settings, "run.dir=broken"), unbroken)


@pytest.mark.parametrize("held", ["model.quantize=nf4", "model.offload=disk"])
def test_lora_on_a_quantised_or_offloaded_base_samples_from_the_weights_that_it_trains(held):
    own = "train.lora.rank=2", "optim.lr=0.03", "train.precision=fp32", held
    run = moe_train.train(None, *grpo_settings(model=saved("olmoe", wide=True)), *own).dir
    assert min(series(run, "grad/total").values()) > 0
    assert max(series(run, "rl/mismatch_kl").values()) < 1e-8


def test_a_dense_model_learns_without_routes():
    run = moe_train.train(None, *grpo_settings(model=saved("llama")), "train.precision=fp32")
    assert run.metrics["grad/total"] > 0
    assert run.metrics["rl/mismatch_kl"] < 1e-8
    assert "rl/route_mismatch" not in run.metrics


def test_an_epoch_takes_each_prompt_once_and_counts_every_update():
    own = "objective.updates=2", "train={steps: null, epochs: 1}"
    run = moe_train.train(None, *grpo_settings(), *own)
    assert run.step == 6
    rows = [sample["row"] for step in samples_of(run.dir).values() for sample in step[::3]]
    assert len(rows) == len(set(rows)) == 12


def test_a_reward_that_lacks_its_column_is_refused_before_the_model_is_read():
    with pytest.raises(UserError, match=r"prompts.jsonl.*needs the column 'answer'"):
        moe_train.train(None, *grpo_settings(), "objective.reward=exact")
    assert not Path("runs").exists()


def test_the_sampler_and_the_trainer_agree_in_a_model_with_dropout():
    folder = shutil.copytree(terse(), "with-dropout")
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attention_dropout": 0.5}))
    run = moe_train.train(None, *grpo_settings(model=folder), *PLAIN_SGD)
    assert run.metrics["rl/mismatch_kl"] < 1e-8
