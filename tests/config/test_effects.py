from pathlib import Path

import pytest

import moe_train
from moe_train import UserError, load_config
from moe_train.config.effects import _needs
from moe_train.config.tree import to_yaml
from moe_train.config.validation import schema_keys
from tests.support.families import saved


@pytest.mark.parametrize(
    "overrides",
    [
        "optim.momentum=0.9",
        "optim.momentum=0.9 optim.name=adamw",
        "optim.betas=[0.8,0.9] optim.name=sgd",
        "optim.muon_momentum=0.5",
        "optim.decay_fraction=0.5 optim.schedule=cosine",
        "optim.min_lr_ratio=0.5 optim.schedule=constant",
        "data.vocab_size=500 data.tokenizer=bytes",
        "data.vocab_size=500 model.pretrained=owner/model",
        "data.val_fraction=0.3 data.val=held.txt",
        "data.events.stride=3",
        "objective.beta=0.5 objective.name=masked",
        "train.lora.alpha=2",
        "eval.min_delta=0.1",
        "eval.tasks_limit=5",
        "eval.patience=2 eval.every=0",
        "recovery.lookback=4",
        "dynamics.rows=2 dynamics.enabled=false",
        "model.moe.top_p=0.9",
        "model.moe.max_k=3",
        "model.moe.noise_steps=5",
        "model.moe.router=hash model.moe.experts=0",
        "model.mlp_size=64",
        "model.paths.budget=0.5 model.paths.enabled=false",
        "balance.paths=1",
        "model.init_std=0.5 model.pretrained=owner/model",
        "model.revision=v2 model.pretrained=.",
        "size.depth=3 run.init_from=earlier",
    ],
)
def test_a_key_without_effect_is_refused(overrides):
    key = overrides.partition("=")[0]
    with pytest.raises(UserError, match=f"^{key} has no effect"):
        load_config(None, *overrides.split())


def test_every_rule_is_about_real_keys():
    known = set(schema_keys())
    for need in _needs(load_config(None, "model.pretrained=owner/model", "model.layers=2")):
        assert {*need.keys, *need.switches} <= known


def test_a_files_key_is_refused_too_unless_an_override_has_switched_it_off():
    Path("idle.yaml").write_text("optim: {momentum: 0.9}")
    with pytest.raises(UserError, match=r"optim\.momentum has no effect"):
        load_config("idle.yaml")
    Path("sgd.yaml").write_text("optim: {name: sgd, momentum: 0.9}")
    assert load_config("sgd.yaml", "optim.name=adamw").optim.name == "adamw"


def test_what_a_preset_or_a_saved_config_has_left_over_is_not_the_users():
    config = load_config("tiny", "optim.schedule=constant")
    Path("copy.yaml").write_text(to_yaml(config.model_dump(mode="json")))
    assert load_config("copy.yaml").optim == load_config(config).optim


def test_a_key_is_checked_again_once_the_pretrained_model_is_known(tuning):
    with pytest.raises(UserError, match=r"balance\.entropy has no effect in a dense model"):
        moe_train.train(None, *tuning, f"model.pretrained={saved('llama')}", "balance.entropy=0.1")


def test_a_key_for_conversations_is_refused_where_there_are_none(quick):
    with pytest.raises(UserError, match=r"data\.drop_unrenderable has no effect"):
        moe_train.train(None, *quick, "data.drop_unrenderable=true")


def test_a_sweep_needs_a_key_to_take_effect_in_only_one_trial(quick):
    with pytest.raises(UserError, match=r"optim\.momentum has no effect"):
        moe_train.sweep(None, *quick, vary={"optim.momentum": [0, 0.9]})
    varied = {"optim.name": ["adamw", "sgd"]}
    moe_train.sweep(None, *quick, "train.steps=1", "optim.momentum=0.9", vary=varied)
    assert len(list(Path("runs").glob("*/*/checkpoints"))) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.flavour=1", "unknown key optim.flavour; optim has name, args, lr, "),
        ("model.connections.foo=1", "; model.connections has kind, "),
        ("wandb.project=x", "unknown key wandb.project; the sections are run, size, "),
        ("optim.warmup=1", "the nearest is optim.warmup_"),
    ],
)
def test_the_nearest_key_is_offered_only_if_it_is_near(override, message):
    with pytest.raises(UserError, match=message):
        load_config(None, override)


def test_a_later_warm_up_replaces_an_earlier_one_in_either_unit():
    optim = load_config("large", "optim.warmup_ratio=0.05").optim
    assert (optim.warmup_steps, optim.warmup_ratio) == (None, 0.05)
    with pytest.raises(UserError, match="each set the warm-up"):
        load_config({"optim": {"warmup_steps": 1, "warmup_ratio": 0.1}})
