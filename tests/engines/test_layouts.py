"""`moe_train.train` on several ranks, against one process."""

import os
import shutil
from pathlib import Path

import pytest

import moe_train
from tests.support.models import assert_close
from tests.support.ranks import run_ranks
from tests.support.runs import repeatable_lines

SETTINGS = (
    "optim={name: sgd, lr: 0.5, momentum: 0.5}",
    "train={clip: 0.4, component_clip: {attention: 0.1}}",
    "balance={load: 0.3, z: 0.05, importance: 0.2, entropy: 0.4, bias_rate: 0.01}",
    "model={init_std: 0.1, moe: {shared_experts: 1}}",
    "log={diag_steps: 1, sample_tokens: 3}",
    "checkpoint.every=3",
)
ZERO0 = {"zero_optimization": {"stage": 0}}


def train(deepspeed, *arguments):
    return moe_train.train(*arguments, deepspeed=deepspeed)


def assert_same_run(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(repeatable_lines(actual), repeatable_lines(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    weights = (moe_train.load_model(folder).state_dict() for folder in (actual, expected))
    assert_close(*weights, tolerance)


@pytest.fixture(scope="module")
def one_process(quick, tmp_path_factory):
    return moe_train.train(None, *quick, *SETTINGS, f"run.dir={tmp_path_factory.mktemp('one')}")


@pytest.mark.parametrize("layout", [None, ZERO0, "zero1", "zero2", "zero3_offload"], ids=str)
def test_every_metric_and_weight_matches_one_process(layout, quick, one_process):
    results = run_ranks(2, train, layout, None, *quick, *SETTINGS, "train.micro_batch_size=1")
    assert results[0].dir == results[1].dir
    assert_same_run(results[0].dir, one_process.dir)


def copy_at_step_3(folder):
    copy = shutil.copytree(folder, Path(f"copy-{len(os.listdir())}").absolute())  # noqa: PTH208
    shutil.rmtree(copy / "checkpoints/step-000005")
    return copy


@pytest.mark.parametrize(("layout", "precision"), [("zero2", "bf16"), ("zero3", "fp32")])
def test_adamw_resumes_bit_for_bit_on_the_same_layout(layout, precision, quick):
    overrides = *quick, "checkpoint.every=3", f"train.precision={precision}"
    unbroken = run_ranks(2, train, layout, None, *overrides)[0].dir
    resumed = run_ranks(2, train, layout, copy_at_step_3(unbroken) / "config.yaml")[0].dir
    assert_same_run(resumed, unbroken, 0)


def test_a_checkpoint_resumes_on_another_layout(one_process):
    sharded = run_ranks(2, train, "zero3", copy_at_step_3(one_process.dir) / "config.yaml")[0].dir
    assert_same_run(sharded, one_process.dir)
