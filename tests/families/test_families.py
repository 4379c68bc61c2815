"""A sample of `make families`, and the families that most users want on several ranks."""

import pytest

import moe_train
from moe_train.models.components import blocks_of
from tests.families.checks import CHECKS, Trial
from tests.families.tiny import families, saved
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on

WANTED = "qwen3_5_moe", "gemma4", "gpt_oss", "nemotron_h", "glm4_moe", "glm5_next"
WANTED += "deepseek_v3", "deepseek_v32", "deepseek_v4", "llama4"


def test_the_families_are_found_without_a_list():
    assert {*WANTED, "mixtral", "kimi_k25", "qwen3_vl_moe"} < set(families())
    assert {"llama", "gemma3", "qwen3_5_moe_text"}.isdisjoint(families())


def test_a_vision_tower_of_the_same_depth_is_not_taken_for_the_text_models_blocks():
    model = moe_train.load_model(saved("qwen3_5_moe"))
    assert len(model.model.visual.blocks) == len(model.model.language_model.layers)
    assert blocks_of(model) is model.model.language_model.layers


UNUSUAL = [(name,) for name in ("gemma4", "nemotron_h", "laguna", "qwen3_5_moe", "llama4")]


@pytest.mark.parametrize("family", sampled(UNUSUAL, UNUSUAL[:3]))
def test_a_family_passes_every_check(family, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    trial = Trial(family)
    for name in CHECKS:
        getattr(trial, name)()


@pytest.mark.parametrize(
    ("family", "layout"),
    sampled(
        [(family, layout) for family in WANTED for layout in ("zero3", "zero2+ep2")]
        + [(family, layout) for family in ("jamba", "deepseek_v32") for layout in ("ddp", "fsdp")]
        + [("qwen3_next", layout) for layout in ("ddp", "fsdp", "zero1")]
        + [("dbrx", "zero3"), ("jetmoe", "zero3"), ("lfm2_moe", "zero1"), ("lfm2_moe", "zero3")],
        [("lfm2_moe", "zero3"), ("nemotron_h", "zero2+ep2")],
    ),
)
def test_a_layout_matches_one_process(family, layout, tuning):
    overrides = (
        f"model.pretrained={saved(family)}",
        *tuning,
        "data.seq_len=128",
        "optim={name: sgd, lr: 0.05, momentum: 0.5}",
        "train={steps: 3, batch_size: 4, micro_batch_size: 1}",
        "balance={load: 0.3, scope: global}",
        "log.diag_steps=1",
        "checkpoint.every=2",
    )
    expected, actual = (train_on(name, 2, None, *overrides) for name in ("single", layout))
    assert_same_run(actual, expected)
    assert_same_run(train_on("single", 1, copy_until(actual, 2)), expected)


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["ergo", "dbrx"])
def test_experts_that_cannot_be_spread_are_refused(family, tuning):
    with pytest.raises(Exception, match=r"train\.expert_parallel cannot apply"):
        train_on("zero2+ep2", 2, None, f"model.pretrained={saved(family)}", *tuning)


@pytest.mark.parametrize(
    ("family", "override", "cause"),
    [
        ("diffusion_gemma", "train.steps=1", "is a diffusion model"),
        ("jetmoe", "train.only_experts=[0]", "train.only_experts cannot apply to JetMoe"),
    ],
)
def test_what_cannot_work_is_refused_by_name(family, override, cause, tuning):
    with pytest.raises(moe_train.UserError, match=cause):
        moe_train.train(None, f"model.pretrained={saved(family)}", *tuning, override)


def test_a_router_that_returns_probabilities_is_read_at_its_logits(tuning):
    run = moe_train.train(None, f"model.pretrained={saved('gemma4')}", *tuning, "train.steps=1")
    assert run.metrics["moe/logit_size"] < 0.25  # the least that four probabilities could have
