import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_train
from moe_train.data.packing import as_batch
from moe_train.diagnostics.gradients import squared_norms
from moe_train.diagnostics.inspection import Spread, inspect, logit_problem
from moe_train.diagnostics.metrics import routing_metrics
from moe_train.diagnostics.percentiles import Percentiles
from moe_train.models.components import Anatomy
from moe_train.records import RoutingStats, Shard
from tests.support.models import ragged_batch, tiny_model

LAYER = moe_train.MoE(2, experts=4)


def stats_of(counts, entropy):
    counts = torch.tensor(counts)
    blocks = tuple(range(1, len(counts) + 1))
    return RoutingStats(
        blocks,
        counts,
        torch.tensor(entropy),
        torch.zeros(len(counts)),
        counts,
        torch.ones(len(counts)),
        {},
    )


def test_routing_metrics_match_hand_values():
    stats = stats_of([[2, 2, 2, 2], [4, 4, 0, 0]], [math.log(4), 0])
    metrics = routing_metrics(stats, tokens=4)
    expected = {
        "moe/entropy": 0.5,
        "moe/load_entropy": 0.75,
        "moe/max_load": 2,
        "moe/dead_experts": 2,
        "moe/experts_per_token": 2,
        "moe/layer_1/max_load": 1,
        "moe/layer_2/load_entropy": 0.5,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_one_expert_has_zero_entropy():
    metrics = routing_metrics(stats_of([[5]], [0.0]), tokens=5)
    assert (metrics["moe/entropy"], metrics["moe/load_entropy"], metrics["moe/max_load"]) == (
        0,
        0,
        1,
    )


@given(st.lists(st.integers(0, 24), max_size=4))
def test_expert_norms_add_up_wherever_the_shards_are_cut(cuts):
    gradient, cuts = torch.arange(24.0).view(4, 3, 2), sorted(cuts)
    parts = zip([0, *cuts], gradient.flatten().tensor_split(cuts), strict=True)
    shards = [Shard("w", (4, 3, 2), start, values) for start, values in parts]
    anatomy = Anatomy([LAYER], [0], 4, {"w": "experts"}, {"w": 0}, {"w": 0}, {}, {})
    components, experts = squared_norms(shards, anatomy, torch.device("cpu"))
    assert experts.tolist() == [gradient.square().sum((1, 2)).tolist()]
    assert components.sum() == gradient.square().sum()


@pytest.mark.parametrize(
    ("side", "shape", "owners"),
    [
        ("A", (8, 3), torch.arange(4).repeat_interleave(6)),  # [E * r, in]
        ("B", (3, 8), torch.arange(4).repeat(6)),  # [out, r * E]
        ("B", (4, 3, 2), torch.arange(4).repeat_interleave(6)),  # [E, out, r]
    ],
)
@given(cuts=st.lists(st.integers(0, 24), max_size=4))
def test_so_do_those_of_the_experts_adapters(side, shape, owners, cuts):
    name, gradient, cuts = f"experts.lora_{side}.default.weight", torch.arange(24.0), sorted(cuts)
    parts = zip([0, *cuts], gradient.tensor_split(cuts), strict=True)
    shards = [Shard(name, shape, start, values) for start, values in parts]
    anatomy = Anatomy([LAYER], [0], 4, {name: "experts"}, {}, {name: 0}, {name: 0}, {})
    _, experts = squared_norms(shards, anatomy, torch.device("cpu"))
    assert experts.tolist() == [[gradient[owners == n].square().sum() for n in range(4)]]


def test_logit_figures_are_those_of_the_unpadded_logits():
    model, batch = tiny_model(), ragged_batch(rows=50)
    logits = model(input_ids=batch["input_ids"]).logits[batch["attention_mask"].bool()].detach()
    expected = [x.item() for x in (logits.mean(), logits.std(correction=0), *logits.aminmax())]
    with torch.no_grad():
        assert inspect(model, as_batch(batch)).logits["output"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("spread", "problem"),
    [
        ((0, 1, -4, 4), "None"),
        ((math.nan, 1, -4, 4), "not finite"),
        ((0, 1, -4, 80), "saturates"),
        ((-20, 1, -24, -16), "drifted"),
        ((0, 0, 0, 0), "all but equal"),
    ],
)
def test_each_kind_of_wrong_logits_is_told_apart(spread, problem):
    assert problem in str(logit_problem(Spread(*spread)))


def test_percentiles_are_within_a_quarter_percent_of_numpys():
    values, percentiles = np.random.default_rng(0).lognormal(0, 2, 5000), Percentiles()
    for value in values:
        percentiles.add(value)
    restored = Percentiles(percentiles.buckets())
    expected = np.percentile(values, [50, 90, 99, 100], method="inverted_cdf")
    assert [restored.at(p) for p in (50, 90, 99, 100)] == pytest.approx(expected, rel=2.51e-3)
