"""Every objective, on text, bits and events, on several ranks."""

import pytest

import moe_train
from tests.support import events
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.runs import series

BITS = "data={tokenizer: bits, vocab_size: null, val_max_bytes: 60, bits: {compress_warmup: 3}}"
TOKENS = {
    "masked": ("objective.name=masked",),
    "denoise": ("objective={name: denoise, curriculum_steps: 4}",),
    "bits": (BITS,),
    "masked bits": (BITS, "objective.name=masked"),
    "denoised bits": (BITS, "objective.name=denoise"),
}
EVENTS = {
    "events": ("data.events.class_weights.action=balanced",),
    "masked events": ("objective={name: masked, mask_rate: 0.5}",),
    "final_value": ("objective.name=final_value",),
    "next_occurrence": (
        "objective={name: next_occurrence, trigger_column: code, trigger_value: 7}",
    ),
}
NAMES = [*TOKENS, *EVENTS]


def settings(name, quick, tmp_path):
    if name in TOKENS:
        return *quick, *TOKENS[name]
    return events.overrides(quick, events.write(tmp_path / "events.csv"), *EVENTS[name])


@pytest.mark.parametrize(
    ("name", "layout"),
    sampled(
        [(name, "zero2") for name in NAMES]
        + [
            (name, layout)
            for name in ("denoise", "masked events")
            for layout in ("ddp", "fsdp", "zero3", "zero2+ep2")
        ],
        [("denoised bits", "zero2"), ("masked events", "zero3")],
    ),
)
def test_verify_passes(name, layout, quick, tmp_path):
    found = moe_train.verify(None, *settings(name, quick, tmp_path), layouts=[layout])
    assert [step.mismatches for step in found.layouts[layout]] == [[], [], []]


@pytest.mark.parametrize(
    ("name", "layout"),
    sampled(
        [(name, layout) for name in NAMES for layout in ("single", "zero2")]
        + [("denoised bits", "fsdp"), ("denoise", "zero3")],
        [*((name, "single") for name in NAMES), ("events", "zero2")],
    ),
)
def test_a_resume_is_exact_and_every_metric_is_one_processs(name, layout, quick, tmp_path):
    own = (
        *settings(name, quick, tmp_path),
        "checkpoint.every=3",
        "log={diag_steps: 1, sample_tokens: 9}",
        "dynamics.enabled=true",
        "optim={name: sgd, lr: 0.1}",
    )
    unbroken = train_on(layout, 2, None, *own)
    assert max(series(unbroken, "grad/total").values()) > 0
    assert_same_run(train_on(layout, 2, copy_until(unbroken, 3)), unbroken, 0)
    if layout != "single":
        assert_same_run(unbroken, train_on("single", 1, None, *own))
