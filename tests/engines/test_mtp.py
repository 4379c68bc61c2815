"""Multi-token prediction on several ranks, against one process."""

import pytest

import moe_train
from tests.engines.test_pretrained import SETTINGS
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.models import assert_close
from tests.support.mtp import checkpoint, run_heads
from tests.support.runs import series

# Each has one head of its own, and gets a second.
JOBS = {
    "hybrid": ("qwen3_next",),
    "lora": ("qwen3_next", "train={lora: {rank: 2}, activation_checkpointing: true}"),
    "biased": ("deepseek_v3", "balance.bias_rate=0.01"),
}


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [
            (job, layout)
            for job in JOBS
            for layout in ("ddp", "fsdp+ep2", "zero2+ep2", "zero3", "zero3+ep2")
        ]
        + [("biased", "ddp+sp2"), ("biased", "zero3+ep2+sp2")],
        [("hybrid", "zero3+ep2"), ("biased", "ddp+sp2")],
    ),
)
def test_a_layout_matches_one_process_and_resumes_on_it(job, layout, tuning):
    family, *own = JOBS[job]
    overrides = f"model.pretrained={checkpoint(family)}", "model.mtp=2", *tuning, *SETTINGS, *own
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert list(series(actual, "train/mtp_loss")) == [1, 2, 3]
    for run in (actual, train_on("single", 1, copy_until(actual, 2))):
        assert_same_run(run, expected)
        assert_close(run_heads(run), run_heads(expected))


@pytest.mark.matrix
def test_verify_takes_a_model_with_heads(quick):
    assert moe_train.verify(None, *quick, "model.mtp=1", layouts=["zero3+ep2"], steps=2).passed
