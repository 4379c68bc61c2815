"""Pretrained models on several ranks, against one process."""

import pytest
import torch

import moe_train
from tests.support.families import MOE, assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.published import published

SETTINGS = (
    "optim={name: sgd, lr: 0.3, momentum: 0.5}",
    "train={steps: 3, batch_size: 8, micro_batch_size: 2}",
    "balance={load: 0.3, scope: global}",
    "log={diag_steps: 1, sample_tokens: 2}",
    "checkpoint.every=2",
)
JOBS = {
    **{family: (family,) for family in MOE},
    "biased": ("glm4_moe", "balance.bias_rate=0.01", "train.activation_checkpointing=true"),
    "dense": ("gemma2", "balance=null"),
    "upcycled": ("qwen2", "model={reinit_fraction: 0.5, moe: {experts: 4, expert_size: 12}}"),
    "lora": (
        "qwen2_moe",
        "train={lora: {rank: 2}, unfreeze: norm, activation_checkpointing: true}",
    ),
    "lora, biases": ("gpt_oss", "train.lora.rank=2"),
    "lora, own experts": ("ernie4_5_moe", "train.lora.rank=2"),
    "bf16 weights": ("qwen3_moe", "train={lora: {rank: 2}, precision: fp32}"),
    "nf4": ("qwen2_moe", "train={lora: {rank: 2}, precision: fp32}", "model.quantize=nf4"),
    "int8": ("gpt_oss", "train={lora: {rank: 2}, precision: fp32}", "model.quantize=int8"),
    "mxfp4": ("gpt_oss", "train={lora: {rank: 2}, precision: fp32}", "model.quantize=int8"),
    "fp8": ("qwen3_moe", "train={lora: {rank: 2}, precision: fp32}"),
    "nvfp4": ("qwen3_moe", "train={only_experts: [0, 3], precision: fp32}"),
    "chosen": ("mixtral", "train.only_experts={1: [1, 2]}"),
    "chosen, biases": ("gpt_oss", "train.only_experts=[0, 3]"),
    "chosen, own experts": ("ernie4_5_moe", "train.only_experts=[0, 3]"),
    "frozen": ("olmoe", "train.freeze=[experts, embedding]"),
}
FORMATS = "mxfp4", "fp8", "nvfp4"  # the jobs that start from files in that published format
PARTS = [job for job in JOBS if job not in MOE]


def overrides_of(job, tuning):
    family, *own = JOBS[job]
    is_narrow = job in ("bf16 weights", "nf4", "int8")
    folder = saved(family, torch.bfloat16, job == "nf4") if is_narrow else saved(family)
    folder = published(job) if job in FORMATS else folder
    return f"model.pretrained={folder}", *tuning, *SETTINGS, *own


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [
            (job, layout)
            for job in JOBS
            for layout in ("zero3", "zero2+ep2", "zero3+ep2")
            if job != "dense" or "+" not in layout
        ]
        + [(job, layout) for job in PARTS for layout in ("ddp", "fsdp", "zero2")]
        + [(job, "fsdp+ep2") for job in ("lora", "nf4", "biased", "chosen", *FORMATS)]
        + [(job, "zero3+ep2+sp2") for job in ("lora", "biased", "deepseek_v3", "upcycled")]
        + [(job, "zero0+ep2") for job in ("lora", "frozen", "nf4")]
        + [(job, layout) for job in ("nf4", "mxfp4") for layout in ("zero0", "zero1")],
        [
            ("lora", "zero3+ep2+sp2"),
            ("mxfp4", "zero2+ep2"),
            ("gpt_oss", "zero2+ep2"),
        ],
    ),
)
def test_a_layout_matches_one_process_resumes_and_exports(job, layout, tuning):
    overrides = overrides_of(job, tuning)
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert_same_run(actual, expected)
    assert_same_run(train_on("single", 1, copy_until(actual, 2)), expected)
    moe_train.export(actual, "out", dtype="fp32")
    assert_same_logits(stock("out"), moe_train.load_model(actual))


def test_verify_takes_a_pretrained_model_with_its_own_weights(tuning):
    found = moe_train.verify(
        None, f"model.pretrained={saved('qwen3_moe')}", *tuning, layouts=["zero1+ep2"], steps=1
    )
    assert found.passed


@pytest.mark.matrix
def test_verify_takes_adapters_on_published_weights(tuning):
    layouts = ["zero2+ep2", "zero3"]
    assert moe_train.verify(None, *overrides_of("fp8", tuning), layouts=layouts, steps=1).passed


@pytest.mark.matrix
def test_verify_is_not_misled_by_the_near_ties_that_bf16_flips_in_a_transformers_router(tuning):
    flipped = 0
    # The first chooses in groups, but its selection biases leave it few near-ties.
    for family in ("glm4_moe", "qwen3_moe"):
        own = f"model.pretrained={saved(family)}", "train={precision: bf16, batch_size: 8}"
        found = moe_train.verify(None, *tuning, *own, layouts=["zero2"], steps=8)
        assert found.passed
        flipped += sum(step.flipped for step in found.layouts["zero2"])
    assert flipped > 5


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["zero2+ep2", "zero3", "zero3+ep2"])
@pytest.mark.parametrize("job", ["biased", "lora", "gpt_oss", "nf4", "mxfp4"])
def test_bf16_stays_near_fp32(job, layout, tuning):
    overrides = overrides_of(job, tuning)
    runs = (
        train_on("single", 1, None, *overrides),
        train_on(layout, 2, None, *overrides, "train.precision=bf16"),
    )
    expected, actual = (moe_train.evaluate(run)["val/loss"] for run in runs)
    assert actual == pytest.approx(expected, rel=0.02)
