from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_train import Config, UserError, load_config
from moe_train.config.batching import plan_batching
from moe_train.config.loader import PRESETS
from moe_train.config.tree import flatten, read_yaml, to_yaml
from moe_train.config.validation import schema_keys


def from_yaml(text, *overrides, encoding="utf-8"):
    Path("config.yaml").write_text(text, encoding)
    return load_config("config.yaml", *overrides)


def test_scientific_notation_in_yaml_is_a_number():
    config = from_yaml("optim: {lr: 3e-4}\ntrain: {tokens: 2e9}")
    assert (config.optim.lr, config.train.tokens) == (0.0003, 2_000_000_000)


@pytest.mark.parametrize("name", ["007", "no", "1e3", "2026-01-01", "a #b", "x=y", "[1] a.txt"])
def test_a_name_that_looks_like_something_else_stays_text(name):
    assert load_config(None, f"run.dir={name}").run.dir == name
    assert from_yaml(to_yaml({"run": {"dir": name}})).run.dir == name


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "unknown key optim.lrr; the nearest is optim.lr"),
        ("modle.layers=2", "unknown key modle.layers; the nearest is model.layers"),
        ("top_k=1", "the nearest is model.moe.top_k"),
        ("train.lr=1", "the nearest is optim.lr"),
        ("data.train.code.wieght=1", "the nearest is data.train.code.weight"),
        ("model.moe.top_k=17", "top_k is 17, but model.moe.experts is only 16"),
        ("optim.lr=fast", "optim.lr must be a valid number; got 'fast'"),
        ("optim.lr=nan", "optim.lr must be a finite number"),
        ("train.steps=true", "train.steps must be a valid integer"),
        ("train.steps=0", "train.steps must be greater than or equal to 1"),
        ("train.micro_batch_size=x", "train.micro_batch_size must be a valid integer or 'auto'"),
        ("train.component_clip.gate=1", "train.component_clip.gate must be 'embedding'"),
        ("optim.schedule=step", "'cosine', 'linear', 'wsd' or 'constant'"),
        ("model=3", "model holds further keys"),
        ("model.heads=3", "does not divide by model.heads"),
        ("model.kv_heads=3", "must divide model.heads"),
        ("model.moe.dense_layers=4", "leaves none"),
        ("data.encoding=klingon", "data.encoding: 'klingon' is not a text encoding"),
        ("data.train.code.weight=2", "data.train.reference.weight is missing"),
        ("train={steps: 1, epochs: 1}", "train.steps and train.epochs each set the budget"),
        ("steps", "write key=value"),
        ("model.moe.router=topp", "choose from softmax, sigmoid, top_p, relu, expert_choice, hash"),
        ("model.paths.budget=4.5", "choose it from 0 (fast) to 4 (ultra_deep)"),
        ("model.paths={choices: [expert, standard], budget: 0}", "0.25 (standard) to 1 (expert)"),
        ("model.paths.force=deep", "has no effect without model.paths.enabled"),
        ("model.paths.force=slow", "'fast', 'standard', 'expert', 'deep' or 'ultra_deep'"),
        ("model.paths.choices=[fast, slow]", "'fast', 'standard', 'expert', 'deep' or"),
        ("model.paths={choices: [fast, expert], force: deep}", "choices: fast, expert"),
        ("model.paths={choices: [fast, deep], warmup_steps: 5}", "needs expert"),
        ("model.paths.choices=[expert]", "at least two paths"),
        ("model={paths: {enabled: true}, moe: {experts: 0}}", "needs model.moe.experts"),
        (
            "model.moe.groups.a={experts: 2, top_k: 3}",
            "a.experts is only 2; choose top_k from 1 to 2",
        ),
        ("model.moe.groups.a.expert=2", "the nearest is model.moe.groups.a.experts"),
        ("model.moe={experts: 5, groups: {a: 2}}", "adds up to 2"),
        ("model.moe.groups.layer_0=2", "would clash"),
        ("model.moe.selection_groups=3", "must divide model.moe.experts"),
        ("model.moe={selection_groups: 4, top_k: 5}", "choose it from 2 to 4"),
        ("model.moe={selection_groups: 4, router: relu}", "needs the softmax, sigmoid or top_p"),
        ("model.moe={router: relu, max_k: 1}", "choose it from 2 to 16"),
    ],
)
def test_a_mistake_is_named_with_its_fix(override, message):
    with pytest.raises(UserError) as error:
        load_config(None, override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 1\n  lr: 2\n", "config.yaml, line 3: .*'lr' appears twice"),
        ("optim:\n\tlr: 1\n", "config.yaml, line 2"),
        ("- optim\n", "must hold sections"),
        ("run: !!python/object/apply:os.getcwd []", "config.yaml, line 1"),
    ],
)
def test_broken_yaml_is_named_by_line(text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_saved_on_windows_loads(encoding):
    assert from_yaml("run:\r\n  name: été\r\nmodel:\r\n", encoding=encoding).run.name == "été"


def test_derived_sizes_follow_the_one_that_changed():
    model = load_config(None, "model.hidden_size=96", "model.heads=3", "model.moe.experts=1").model
    assert (model.head_size, model.kv_heads, model.moe.top_k, model.mlp_size) == (32, 3, 1, 96)


def test_a_later_budget_replaces_an_earlier_one():
    train = load_config("large", "train.steps=7").train
    assert (train.steps, train.tokens) == (7, None)


def test_sources_are_edited_by_name_and_replaced_by_new_ones():
    edited = load_config(None, "data.train.code.weight=1", "data.train.reference.weight=3")
    assert [(s.path, s.weight) for s in edited.data.train.values()] == [
        (["builtin:code"], 1),
        (["builtin:reference"], 3),
    ]
    replaced = from_yaml("data: {train: {old: a.txt}}", "data.train={new: [b.txt, c.txt]}")
    assert {name: s.path for name, s in replaced.data.train.items()} == {"new": ["b.txt", "c.txt"]}
    added = load_config(None, "data.train.a=a.txt", "data.train.b.path=b.txt")
    assert list(added.data.train) == ["a", "b"]
    assert list(load_config(added, "data.train.a=null").data.train) == ["b"]
    unnamed = load_config(None, "data.train=a.csv", "data.train.text_field=body").data.train["data"]
    assert (unnamed.path, unnamed.text_field) == (["a.csv"], "body")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_being_written_and_holds_no_default(name):
    config = load_config(name)
    assert from_yaml(to_yaml(config.model_dump(mode="json"))) == config
    ours, defaults = flatten(config.model_dump()), flatten(Config().model_dump())
    given = flatten(read_yaml(PRESETS[name])).keys() & defaults.keys()
    assert not [key for key in given if ours[key] == defaults[key]]


@given(st.sampled_from(list(schema_keys())), st.text("01e.-[]{}:, atn'\"&*!", max_size=8))
def test_any_override_gives_a_config_or_a_clear_error(key, value):
    try:
        outcome = load_config(None, f"{key}={value}")
    except UserError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or key.rpartition(".")[2] in outcome


def test_the_automatic_micro_batch_divides_a_ranks_rows():
    config = load_config(None, "train.batch_size=60", "data.seq_len=1024")
    assert plan_batching(config, 2) == (2, 6, 5, 1)


@pytest.mark.parametrize(("ranks", "micro"), [(3, "auto"), (2, 3)])
def test_a_batch_that_does_not_divide_is_refused(ranks, micro):
    config = load_config(None, "train.batch_size=16", f"train.micro_batch_size={micro}")
    with pytest.raises(UserError, match=r"train.batch_size \(16\) does not divide"):
        plan_batching(config, ranks)


def test_a_config_saved_without_lora_gives_a_later_rank_its_default_alpha():
    saved = to_yaml(load_config().model_dump(mode="json"))
    tuned = from_yaml(saved, "train.lora.rank=8", "run.init_from=earlier")
    assert tuned.train.lora.alpha == 16


def test_a_copy_of_a_saved_config_grants_no_trust_and_a_file_of_ones_own_does():
    trusting = load_config(None, "model={pretrained: owner/model, trust_remote_code: true}")
    assert not from_yaml(to_yaml(trusting.model_dump(mode="json"))).model.trust_remote_code
    assert from_yaml("model: {pretrained: a/b, trust_remote_code: true}").model.trust_remote_code


def test_null_restores_a_default_unless_it_is_a_value_of_its_own():
    config = load_config("heads", "data.seq_len=null", "model.connections.cascade=null")
    assert (config.data.seq_len, config.data.is_given("seq_len")) == (256, False)
    assert config.model.connections.cascade is None
