from pathlib import Path

import pytest

from moe_train import UserError
from moe_train.config import job as job_module
from moe_train.config.deepspeed_file import BUNDLED
from moe_train.config.layout import launched_layout
from moe_train.config.tree import flatten


def plan_job(source, overrides, deepspeed):
    return job_module.plan_job(source, overrides, launched_layout(deepspeed, fsdp=False))


def resolved(deepspeed, *overrides, on_gpu=False):
    return plan_job(None, overrides, deepspeed).deepspeed_settings(on_gpu)


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_a_bundled_file_is_filled_from_the_config(name, monkeypatch):
    for variable in ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(variable, "2")
    overrides = "train={batch_size: 24, micro_batch_size: 4, clip: 0.5, precision: bf16}"
    settings = flatten(resolved(name, overrides))
    assert name in BUNDLED
    assert "auto" not in settings.values()
    assert settings["zero_optimization.stage"] == int(name[4])
    assert settings["gradient_accumulation_steps"] == 3
    assert settings["gradient_clipping"] == 0.5
    assert (settings["bf16.enabled"], settings["fp16.enabled"]) == (True, False)


def test_a_fixed_value_fills_a_key_that_the_user_left_unset():
    file = {
        "train_batch_size": 12,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.25,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.8, 0.9], "eps": "auto"}},
    }
    config = plan_job("small", (), file).config
    assert (config.train.batch_size, config.train.micro_batch_size) == (12, 4)
    assert (config.train.clip, config.train.precision) == (0.25, "bf16")
    assert (config.optim.lr, config.optim.betas) == (0.5, (0.8, 0.9))
    assert "optimizer" not in resolved(file)


@pytest.mark.parametrize(
    ("file", "override", "message"),
    [
        ({"gradient_clipping": 2}, "train.clip=1", "train.clip is 1.0, but gradient_clipping .* 2"),
        ({"bf16": {"enabled": True}}, "train.precision=fp32", "is fp32, but bf16.enabled"),
        ({"bf16": {"enabled": False}}, "train.precision=bf16", "is bf16, but bf16.enabled"),
        ({"gradient_accumulation_steps": 2}, "train.micro_batch_size=1", "steps .* is 2, .*size 1"),
        ({"train_batch_size": "AUTO"}, "run.seed=0", "train_batch_size in the .*got 'AUTO'"),
        ({"zero_optimisation": {"stage": 2}}, "run.seed=0", "or write zero_optimization"),
        ({"zero_optimization": True}, "run.seed=0", "must be a JSON object"),
        ({"zero_optimization": {"round_robin_gradients": True}}, "run.seed=0", "not supported"),
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "run.seed=0", "not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "run.seed=0", '"cpu" or'),
        ({"bf16": {"enabled": "false"}}, "run.seed=0", "must be true, false"),
        ({"scheduler": {"type": "WarmupLR"}}, "run.seed=0", "set optim.schedule"),
        ({"optimizer": {"type": "Lamb"}}, "run.seed=0", "use AdamW or SGD"),
        ({"steps_per_print": "auto"}, "run.seed=0", 'steps_per_print .* cannot be "auto"'),
    ],
)
def test_a_disagreement_names_both_sides(file, override, message):
    with pytest.raises(UserError, match=message):
        resolved(file, override)


def test_a_micro_batch_and_an_accumulation_give_the_batch_and_fp16_off_allows_bf16():
    parts = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    settings = resolved({**parts, "fp16": {"enabled": False}}, "train.precision=bf16")
    assert (settings["train_batch_size"], settings["bf16"]["enabled"]) == (6, True)


def test_two_explicit_values_that_agree_are_accepted():
    assert resolved({"gradient_clipping": 2}, "train.clip=2.0")["gradient_clipping"] == 2


def test_an_fp32_warm_up_keeps_deepspeed_in_fp32():
    overrides = "train.precision=fp16", "train.fp32_warmup_steps=3"
    assert resolved("zero2", overrides[0], on_gpu=True)["fp16"]["enabled"]
    assert not resolved("zero2", *overrides, on_gpu=True)["fp16"]["enabled"]


def test_a_broken_or_missing_file_is_named():
    Path("ds.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(UserError, match=r"ds.json, line 3"):
        resolved("ds.json")
    with pytest.raises(UserError, match=r"zero9.* one of zero1"):
        resolved("zero9")


def test_accelerates_precision_flag_counts_as_a_setting(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert plan_job(None, (), None).config.train.precision == "bf16"
    with pytest.raises(UserError, match="--mixed_precision says bf16"):
        plan_job(None, ("train.precision=fp32",), None)
