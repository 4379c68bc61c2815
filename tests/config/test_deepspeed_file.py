from pathlib import Path

import pytest

from moe_train import UserError
from moe_train.config.deepspeed_file import BUNDLED
from moe_train.config.deepspeed_keys import check_zero_settings
from moe_train.config.layout import launched_layout
from moe_train.config.tree import flatten, merge, nest
from moe_train.training.request import read_request


def request_with(source, overrides, deepspeed):
    return read_request(source, overrides, launched_layout(deepspeed, fsdp=False))


def resolved(deepspeed, *overrides, on_gpu=False):
    return request_with(None, overrides, deepspeed).draft.deepspeed_settings(on_gpu)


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


@pytest.mark.parametrize(
    ("method", "largest_gradient"),
    [
        ("train.freeze=[]", 512 * 128 * 32),
        ("train.lora.rank=2", 512 * 128 * 2),
        ("train.only_experts=[1,2,3]", 3 * 128 * 32),
        ("train.select_experts=0.25", 128 * 128 * 32),
        ("train.freeze=experts", 2 * 40 * 32),
    ],
)
def test_a_bucket_is_sized_for_the_gradients_that_there_are(method, largest_gradient):
    draft = request_with(None, ["model.pretrained=any/model", method], "zero3").draft
    model = draft.config.model
    model.hidden_size = 32
    model.mlp_size = 40
    model.moe.experts = 512
    model.moe.expert_size = 64
    zero = draft.deepspeed_settings(on_gpu=False)["zero_optimization"]
    assert zero["reduce_bucket_size"] == largest_gradient
    assert zero["stage3_prefetch_bucket_size"] == 512 * 128 * 32  # frozen stacks are gathered too


def test_a_fixed_value_fills_a_key_that_the_user_left_unset():
    file = {
        "train_batch_size": 12,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.25,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": [0.8, 0.9], "eps": "auto"}},
    }
    config = request_with("small", (), file).draft.config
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
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "run.seed=0", "not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "run.seed=0", '"cpu" or'),
        ({"bf16": {"enabled": "false"}}, "run.seed=0", "must be true, false"),
        ({"scheduler": {"type": "OneCycle"}}, "run.seed=0", "set optim.schedule"),
        ({"scheduler": {"type": "WarmupLR"}}, "optim.schedule=wsd", "scheduler.type .* WarmupLR"),
        ({"scheduler": {"type": "WarmupLR"}}, "optim.warmup_steps=5", "default for .* says 1000"),
        ({"compile": {"disable": False}}, "train.compile=false", "but compile in .* says True"),
        ({"compile": {"backend": "eager"}}, "run.seed=0", "train.compile uses inductor"),
        ({"optimizer": {"type": "Lamb"}}, "run.seed=0", "use AdamW or SGD"),
        ({"steps_per_print": "auto"}, "run.seed=0", 'steps_per_print .* cannot be "auto"'),
    ],
)
def test_a_disagreement_names_both_sides(file, override, message):
    with pytest.raises(UserError, match=message):
        resolved(file, override)


def test_a_micro_batch_and_an_accumulation_give_the_batch_and_fp16_off_allows_bf16():
    parts = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    others = {"fp16": {"enabled": False}, "zero_optimization": {"stage": 1}}
    settings = resolved({**parts, **others}, "train.precision=bf16")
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


def test_a_key_with_two_values_is_refused():
    Path("ds.json").write_text('{"gradient_clipping": 1, "gradient_clipping": 2}')
    with pytest.raises(UserError, match="gradient_clipping two different values"):
        resolved("ds.json")


def test_one_message_lists_every_refused_key():
    file = {
        "amp": {"enabled": True},
        "bf16": {"enabled": "yes"},
        "optimizer": {"type": "Lamb", "params": {"bias_correction": False}},
        "scheduler": {"type": "WarmupLR", "params": {"cos_min_ratio": 0.1}},
        "steps_per_print": "auto",
        "zero_optimization": {"stage": 4, "offload_param": {"device": "nvme"}, "overlap_com": 1},
    }
    with pytest.raises(UserError, match="cannot use 9 settings") as error:
        resolved(file)
    assert {line.split()[0] for line in str(error.value).splitlines()[1:]} == {
        *("amp", "bf16.enabled", "optimizer.type", "optimizer.params.bias_correction"),
        *("scheduler.params.cos_min_ratio", "steps_per_print", "zero_optimization.stage"),
        *("zero_optimization.offload_param.device", "zero_optimization.overlap_com"),
    }


@pytest.mark.parametrize("value", [False, 0, None, "auto", {}, {"enabled": False}, True])
@pytest.mark.parametrize(
    "key",
    [
        "gradient_clipping",
        "bf16.enabled",
        "fp16.loss_scale",
        "optimizer.params.weight_decay",
        "scheduler.params.warmup_min_lr",
        "zero_optimization.overlap_comm",
        "zero_optimization.offload_optimizer.pin_memory",
    ],
)
def test_a_misspelt_key_is_refused_whatever_its_value(key, value):
    file = merge({"scheduler": {"type": "WarmupLR"}}, nest(key[:-1], value))
    with pytest.raises(UserError, match=f"{key[:-1]} in .* or write {key.split('.')[-1]}$"):
        resolved(file)


def test_no_key_of_deepspeeds_own_sections_is_taken_for_a_misspelling():
    from deepspeed.compile.config import CompileConfig
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import config as zero

    sections = {
        "compile": CompileConfig,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
    }
    for section, model in sections.items():
        for name, field in model.model_fields.items():
            default = None if field.default_factory else field.default
            for spelling in (name, field.alias or name):
                assert resolved(nest(f"{section}.{spelling}", default))["train_batch_size"] == 16


def test_what_is_dropped_or_switched_off_never_reaches_deepspeed():
    zero = {
        "stage": 3,
        "round_robin_gradients": True,
        "gather_16bit_weights_on_model_save": True,
        "stage3_gather_fp16_weights_on_model_save": True,
        "stage3_gather_16bit_weights_on_model_save": "auto",
        "stage3_max_live_parameters": "auto",
        "zero_hpz_partition_size": 1,
        "_why": "a comment",
    }
    file = {
        "zero_optimization": zero,
        "comms_config": {"verbose": True},
        "monitor_config": {"enabled": True},
        "wandb": {"enabled": False, "project": "p"},
        "amp": {"enabled": False},
        "scheduler": {"type": "WarmupLR"},
    }
    assert resolved(file) == resolved({"zero_optimization": {"stage": 3}})
    [note] = request_with(None, (), file).notes()
    assert (
        "ignoring zero_optimization.round_robin_gradients, comms_config, monitor_config in" in note
    )


def test_a_users_own_engine_cannot_have_a_key_dropped():
    with pytest.raises(UserError, match="round_robin_gradients in its config is not supported"):
        check_zero_settings({"zero_optimization": {"round_robin_gradients": True}}, "its config")


@pytest.mark.parametrize(
    ("section", "compiles"),
    [
        ({"disable": False, "backend": "inductor"}, True),
        ({"enabled": True}, True),
        ({"deepcompile": True}, True),
        ({"disable": True, "backend": "inductor"}, False),
        ({"deepcompile": False}, False),
    ],
)
def test_compile_becomes_train_compile(section, compiles):
    assert request_with(None, (), {"compile": section}).draft.config.train.compile is compiles
    assert "compile" not in resolved({"compile": section})


def test_a_schedulers_peak_replaces_the_optimizers_rate_with_a_note():
    file = {"optimizer": {"params": {"lr": 0.5}}, "scheduler": {"type": "WarmupDecayLR"}}
    request = request_with(None, (), file)
    assert request.draft.config.optim.lr == 0.001
    assert "(0.001) replaces optimizer.params.lr (0.5)" in request.notes()[0]


def test_gradients_of_16_bit_weights_accumulate_in_fp32_unless_the_file_says_otherwise():
    split = "train={precision: bf16, batch_size: 8, micro_batch_size: 2}"
    assert resolved("zero2", split)["data_types"] == {"grad_accum_dtype": "fp32"}
    own = {"zero_optimization": {"stage": 2}, "data_types": {"grad_accum_dtype": "bf16"}}
    assert resolved(own, split)["data_types"] == own["data_types"]
    assert "data_types" not in resolved("zero2", split, "train.micro_batch_size=8")
    assert not resolved("zero0", split)["bf16"]["enabled"]  # its weights stay in fp32
