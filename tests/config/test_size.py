from pathlib import Path

import pytest
import yaml

import moe_train
from moe_train import UserError, load_config
from moe_train.config.loader import PRESETS
from moe_train.models.builder import backbone_config, empty_model
from moe_train.models.counts import flops_per_token
from moe_train.training import precision


def spent(config):
    """As a run counts it, on the real model."""
    model = empty_model(backbone_config(config, config.data.vocab_size))
    length = config.data.seq_len
    return flops_per_token(model, length) * length * config.train.batch_size * config.train.steps


@pytest.mark.parametrize("flops", [3e12, 1e15, 1e18, 1e20])
def test_a_budget_is_what_the_run_spends(flops):
    assert spent(load_config("fast", f"size.flops={flops}")) == pytest.approx(flops, rel=0.01)


def test_every_depth_is_valid_and_its_budget_leads_back_to_it():
    configs = [load_config("fast", f"size.depth={depth}") for depth in range(1, 65)]
    assert [config.model.layers for config in configs] == list(range(1, 65))
    for config in configs[1], configs[4], configs[11]:
        assert load_config(None, f"size.flops={spent(config)}").model == config.model


def test_it_brings_the_recipe_and_any_key_given_with_it_wins():
    config = load_config("tiny", "optim.lr=0.5", "size.depth=6", "train.epochs=2")
    assert (config.optim.name, config.model.hidden_size) == ("muon", 384)
    assert (config.optim.lr, config.train.steps, config.size.flops) == (0.5, None, None)
    in_a_file = load_config({"size": {"depth": 6}, "model": {"layers": 3}})
    assert (in_a_file.model.layers, in_a_file.model.hidden_size) == (3, 384)


@pytest.mark.parametrize("preset", ["tiny", "small", "base", "large", "groups"])
def test_size_gives_the_same_recipe_on_top_of_a_preset_and_of_its_saved_config(preset):
    Path("saved.yaml").write_text(yaml.safe_dump(load_config(preset).model_dump(mode="json")))
    expected = load_config("fast", "size.depth=6")
    for source in preset, "saved.yaml":
        config = load_config(source, "size.depth=6")
        assert config.model.model_dump() == expected.model.model_dump()
        assert config.balance.bias_rate == 1


def test_a_saved_config_keeps_its_values_until_size_is_overridden():
    config = load_config("fast", "size.depth=4", "optim.name=adamw", "model.hidden_size=64")
    Path("saved.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert load_config("saved.yaml").model_dump() == config.model_dump()
    assert load_config(config).model_dump() == config.model_dump()
    assert load_config("saved.yaml", "size.depth=8").model.hidden_size == 512


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["size.depth=0"], "size.depth must be"),
        (["size.flops=100"], "size.flops must be"),
        (["size=4"], "size holds further keys"),
        (["size.depth=4", "model.pretrained=a/b"], "size is for a model from scratch"),
    ],
)
def test_a_size_that_means_nothing_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(None, *overrides)


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "fp32"), (True, "bf16")])
def test_fast_picks_its_precision_and_exports_as_a_transformers_model(
    has_bf16, expected, quick, monkeypatch
):
    monkeypatch.setattr(precision, "multiplies_bf16", lambda: has_bf16)
    run = moe_train.train("fast", *quick, "train.steps=3", "model.moe.expert_size=8")
    assert load_config(run.dir).train.precision == expected
    assert moe_train.export(run.dir, "out").architecture == "Glm4MoeForCausalLM"


def test_an_override_of_one_key_keeps_the_files_other():
    both = load_config(None, "size={depth: 8, flops: 1e13}")
    assert load_config({"size": {"depth": 8}}, "size.flops=1e13") == both
    assert load_config({"size": {"flops": 1e13}}, "size.depth=8") == both


def test_an_override_of_size_leaves_the_rest_of_a_file_alone():
    config = load_config({"optim": {"lr": 0.5}, "model": {"kv_heads": 1}}, "size.depth=4")
    assert (config.optim.lr, config.model.kv_heads, config.model.layers) == (0.5, 1, 4)


@pytest.mark.parametrize(
    "override",
    ["train.batch_size=4", "data.seq_len=64", "model.hidden_size=128", "model.moe.experts=0"],
)
def test_a_budget_is_spent_whatever_else_is_changed(override):
    assert spent(load_config(None, "size.flops=1e15", override)) == pytest.approx(1e15, rel=0.01)


def test_the_last_budget_wins_whatever_its_unit():
    assert load_config(None, "size.flops=1e15", "train.steps=7").train.steps == 7
    later = load_config({"train": {"epochs": 7}}, "size.flops=1e15")
    assert spent(later) == pytest.approx(1e15, rel=0.01)


def test_the_rate_falls_with_the_width_and_not_with_the_length():
    rates = [
        load_config(None, f"size={{depth: {depth}, flops: {flops}}}").optim.lr
        for depth, flops in [(2, 3e12), (2, 3e14), (4, 3e14)]
    ]
    assert rates == [0.0078, 0.0078, 0.0039]


@pytest.mark.parametrize("name", ["adamw", "torch.optim:Adamax"])
def test_the_recipes_betas_are_only_for_what_muon_leaves_to_adamw(name):
    assert load_config("fast").optim.betas == (0.5, 0.99)
    assert load_config("fast", f"optim.name={name}").optim.betas == (0.9, 0.95)


def test_a_run_resumes_by_its_command_with_the_recipe_that_it_began_with(quick, monkeypatch):
    earlier = yaml.safe_load(PRESETS["fast"].read_text())
    earlier["size"]["flops"] = 3.3e12
    earlier["optim"] |= {"betas": [0.9, 0.95], "muon_momentum": 0.95, "lr_scale": {"embedding": 20}}
    Path("earlier.yaml").write_text(yaml.safe_dump(earlier))
    command = "fast", *quick, "model.moe.expert_size=8", "run.dir=run"
    with monkeypatch.context() as patch:
        patch.setitem(PRESETS, "fast", Path("earlier.yaml"))
        moe_train.train(*command, "train.steps=2")
    moe_train.train(*command, "train.steps=3")
    config = load_config("run")
    assert (config.size.flops, config.train.steps) == (3.3e12, 3)
    assert (config.optim.betas, config.optim.muon_momentum) == ((0.9, 0.95), 0.95)
    assert config.optim.lr_scale == {"embedding": 20}
