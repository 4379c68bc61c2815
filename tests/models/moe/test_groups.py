import math

import pytest
import torch

import moe_train
from moe_train.diagnostics.metrics import step_metrics
from tests.support.models import NO_LOSSES, assert_close, ragged_batch, step_gradients, tiny_model
from tests.support.routing import tokens_of

GROUPS = "model.moe={experts: 6, groups: {wide: {experts: 4, top_k: 2}, few: 2}}"
SIGMOID = "model.moe.groups.few={experts: 2, router: sigmoid}"


def test_groups_are_separate_layers_whose_outputs_add():
    layer = tiny_model(GROUPS, SIGMOID).model.layers[0].mlp
    hidden = torch.linspace(-9, 9, 160).sin().view(10, 16)
    tokens = tokens_of([range(10)])
    expected = 0
    alone = {"experts: 2, top_k: 1, router: sigmoid": slice(0, 2), "experts: 4": slice(2, 6)}
    for router, (settings, own) in zip(layer.gates, alone.items(), strict=True):
        part = tiny_model(f"model.moe={{{settings}}}").model.layers[0].mlp
        part.gate.weight = router.weight
        part.experts.load_state_dict({k: v[own] for k, v in layer.experts.state_dict().items()})
        expected = expected + part.mix(hidden, tokens)
    calls = []
    layer.experts.register_forward_hook(lambda *_: calls.append(1))
    assert_close(layer.mix(hidden, tokens), expected)
    assert calls == [1]


def test_a_collapsed_group_shows_in_its_own_figures_and_not_in_the_other_s():
    model = tiny_model(GROUPS, "model.layers=1")
    model.model.embed_tokens.weight.data[:, 0] = 100
    few, wide = model.model.layers[0].mlp.gates
    few.weight.data[:, 0], wide.weight.data = torch.tensor([5.0, -5.0]), wide.weight.data * 0
    result, _ = step_gradients(model, ragged_batch(), balance={**NO_LOSSES, "load": 0.1})
    expected = {
        "aux/few/load": 2,
        "aux/wide/load": 1,
        "aux/load": 1.5,
        "aux/total": 0.15,
        "aux/wide/z": math.log(4) ** 2,
        "moe/few/entropy": 0,
        "moe/wide/entropy": 1,
        "moe/entropy": 0.5,
        "moe/few/dead_experts": 1,
        "moe/few/max_load": 2,
        "moe/few/experts_per_token": 1,
        "moe/experts_per_token": 3,
    }
    metrics = step_metrics(result)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_capacity_drops_in_training_only_and_says_how_much():
    model = tiny_model("model.layers=1", "model.moe={top_k: 1, capacity_factor: 2}")
    ids = torch.full((2, 12), 7)  # one token, so one expert, which may take half of them
    result, _ = step_gradients(model, {"input_ids": ids})
    metrics = step_metrics(result)
    assert (metrics["moe/dropped"], metrics["moe/experts_per_token"]) == (0.5, 0.5)
    dropless = tiny_model("model.layers=1", "model.moe.top_k=1")(input_ids=ids).logits
    assert torch.equal(model.eval()(input_ids=ids).logits, dropless)


def test_the_preset_has_four_pools_whatever_their_order():
    moe = moe_train.load_config("groups", "model.moe.groups.skill=6").model.moe
    sizes = [(name, group.experts) for name, group in moe.groups.items()]
    assert sizes == [("knowledge", 16), ("meta", 4), ("safety", 2), ("skill", 6)]
    assert (moe.experts, moe.top_k) == (28, 5)
    assert (
        "meta" not in moe_train.load_config("groups", "model.moe.groups.meta=null").model.moe.groups
    )
