"""DPO, distillation and selected experts on several ranks, against one process."""

import pytest

import moe_train
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.pairs import dpo_settings, pairs

SETTINGS = (
    "optim={name: sgd, lr: 0.05, momentum: 0.5}",
    "train={steps: 3, batch_size: 8, micro_batch_size: 2}",
    "balance.load=0.3",
    "checkpoint.every=2",
    "dynamics.enabled=true",
    "log={diag_steps: 1, sample_tokens: 2}",
)
JOBS = "dpo", "dpo with lora", "distill", "selected"
LAYOUTS = "ddp", "fsdp+ep2", "zero2+ep2", "zero3", "zero3+ep2"


def overrides_of(job, tuning):
    if job.startswith("dpo"):
        lora = "train={lora: {rank: 2}, activation_checkpointing: true}"
        own = *dpo_settings(pairs(40), pairs(5, 1)), *[lora] * (job != "dpo")
    elif job == "distill":
        own = (f"objective={{name: distill, teacher: {saved('mixtral')}, lm_share: 0.3}}",)
    else:
        own = "train.select_experts=0.5", "train.unfreeze=router"
    return f"model.pretrained={saved('qwen3_moe')}", *tuning, *SETTINGS, *own


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [(job, layout) for job in JOBS for layout in LAYOUTS] + [("distill", "zero3+ep2+sp2")],
        [("dpo with lora", "zero3+ep2"), ("distill", "zero3+ep2+sp2"), ("selected", "zero2+ep2")],
    ),
)
def test_a_layout_matches_one_process_and_resumes_on_it(job, layout, tuning):
    overrides = overrides_of(job, tuning)
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert_same_run(actual, expected)
    assert_same_run(train_on("single", 1, copy_until(actual, 2)), expected)


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [(j, own) for j in JOBS for own in ("ddp", "zero2+ep2")], [("dpo with lora", "zero2+ep2")]
    ),
)
def test_verify_passes_in_bf16(job, layout, tuning):
    overrides = *overrides_of(job, tuning), "train.precision=bf16"
    assert moe_train.verify(None, *overrides, layouts=[layout], steps=2).passed
