import json
import math
import random

import pytest
import torch

import moe_train
from moe_train.diagnostics.alarms import Watch
from moe_train.diagnostics.remedies import Routers
from moe_train.records import RoutingStats, StepResult
from tests.support.layouts import copy_until
from tests.support.mlflow import only_run
from tests.support.rigging import collapsing
from tests.support.runs import series, status_of


def result(experts=16, loss=3.0, norm=1.0, applied=True, **second_layer):
    """Of a model with two routed layers, 0 and 3, of which the first is healthy."""
    healthy = {
        "counts": [100] * experts,
        "entropy": math.log(experts) / 2,
        "dropped": 0.0,
        "logit_size": 2.0,
    }
    layers = {
        key: torch.tensor([value, second_layer.get(key, value)]) for key, value in healthy.items()
    }
    stats = RoutingStats(layers=(0, 3), grad_norms=None, groups={}, **layers)
    norms = {(None, "embedding"): 1.0, (0, "attention"): 1.0, (3, "attention"): norm}
    return StepResult(loss, {}, 800, 0.1, applied, {}, {}, stats, None, norms, {})


def watching(*overrides, **routers):
    config = moe_train.load_config(None, *overrides)
    return Watch(
        config.alarms, [config.model.moe] * 2, config.model.paths, routers=Routers(**routers)
    )


def feed(watch, results, first=1):
    for step, each in enumerate(results, first):
        list(watch.observe(step, each))
    return [(a.kind, a.layer, a.first_step, a.raised_step, a.cleared_step) for a in watch.alarms]


FAULTS = {
    "collapse": ({"counts": [10] * 14 + [900, 900]}, 3, 30),
    "dead_experts": ({"counts": [1] + [100] * 15}, 3, 200),
    "undecided": ({"entropy": math.log(16) - 0.001}, 3, 200),
    "router_logits": ({"logit_size": 30.0}, 3, 20),
    "dropped": ({"dropped": 0.4}, 3, 50),
    "no_gradient": ({"norm": 0.0}, 3, 20),
    "not_finite": ({"loss": math.nan, "applied": False}, None, 3),
    "loss_spike": ({"loss": 5.0}, None, 1),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_an_alarm_names_its_layer_and_first_bad_step_once_the_fault_has_lasted(kind):
    fault, layer, patience = FAULTS[kind]
    well, bad = [result()] * 40, [result(**fault)] * patience
    assert feed(watching(), well + bad[1:] + well) == []
    assert feed(watching(), well + bad) == [(kind, layer, 41, 40 + patience, None)]
    assert feed(watching(), well + bad + well) == [(kind, layer, 41, 40 + patience, 41 + patience)]
    assert feed(watching(f"alarms.ignore={kind}"), well + bad) == []


@pytest.mark.parametrize("kind", FAULTS)
def test_a_resume_in_the_middle_of_a_fault_raises_the_same_alarm(kind):
    fault, _, patience = FAULTS[kind]
    results, cut = [result()] * 40 + [result(**fault)] * patience, 40 + patience // 2
    before, after = watching(), watching()
    feed(before, results[:cut])
    after.restore(json.loads(json.dumps(before.state())))
    assert feed(after, results[cut:], cut + 1) == feed(watching(), results)


@pytest.mark.parametrize(
    ("experts", "top_k", "counts", "collapsed"),
    [
        (4, 3, [100, 100, 100, 60], False),  # 83% on the busiest three is near even
        (4, 3, [100, 100, 100, 5], True),
        (16, 2, [1500] + [100] * 15, True),  # one expert has every token
        (16, 2, [900] + [100] * 15, False),
        (2, 2, [100, 100], False),
        (128, 8, [100] * 8 + [10] * 120, False),
        (128, 8, [1000] * 8 + [3] * 120, True),
    ],
)
def test_what_counts_as_collapsed_scales_with_the_experts_and_k(experts, top_k, counts, collapsed):
    watch = watching(f"model.moe={{experts: {experts}, top_k: {top_k}}}")
    assert bool(feed(watch, [result(experts, counts=counts)] * 40)) == collapsed


ROUTING_FAULTS = "collapse", "dead_experts", "undecided", "router_logits", "dropped"


@pytest.mark.parametrize("kind", ROUTING_FAULTS)
def test_a_trained_router_is_excused_what_it_began_with_and_no_more(kind):
    fault, layer, patience = FAULTS[kind]
    bad = [result(**fault)] * patience
    assert feed(watching(pretrained=True), bad + bad[:10]) == []
    # From the second step, while the baseline is still being taken.
    [alarm] = feed(watching(pretrained=True), [result(), *bad, *bad[:10]])
    assert alarm[:3] == (kind, layer, 2)


def test_an_expert_that_always_took_every_token_hides_no_second_one():
    def step(first, second):  # of 1,000 tokens that each take 8 of 32 experts
        return result(32, counts=[first, second] + [(8000 - first - second) // 30] * 30)

    watch = watching("model.moe={experts: 32, top_k: 8}", pretrained=True)
    assert feed(watch, [step(940, 250)] * 5 + [step(1000, 250)] * 40) == []
    assert feed(watch, [step(1000, 990)] * 30, 46) == [("collapse", 3, 46, 75, None)]
    assert "expert 1 took nearly every token" in watch.alarms[0].finding
    assert "it was 25% at the start" in watch.alarms[0].finding


@pytest.mark.parametrize("cut", [2, 20])
def test_the_baseline_survives_a_resume_and_gives_the_drift(cut):
    results = [result(4, counts=[60, 20, 10, 10]), *[result(4, counts=[35, 45, 10, 10])] * 4]
    results += [result(4, counts=[0, 100, 0, 100])] * 30
    before, after = (watching("model.moe.experts=4", pretrained=True) for _ in range(2))
    feed(before, results[:cut])
    after.restore(json.loads(json.dumps(before.state())))
    assert feed(after, results[cut:], cut + 1) == [("collapse", 3, 6, 35, None)]
    # From shares of 0.4, 0.4, 0.1 and 0.1, half of the load has moved.
    expected = {"moe/drift": 0.25, "moe/layer_0/drift": 0, "moe/layer_3/drift": 0.5}
    assert after.metrics(results[-1]) == pytest.approx(expected | {"alarms/active": 1})


def test_a_checkpoint_without_a_baseline_goes_on_against_even_routing(caplog):
    bad, watch = [result(**FAULTS["collapse"][0])] * 30, watching(pretrained=True)
    with caplog.at_level("INFO"):
        watch.restore(watch.state() | {"baseline": None})
    assert "does not record how the routers began" in caplog.text
    assert feed(watch, bad) == [("collapse", 3, 1, 30, None)]


@pytest.mark.parametrize("kind", ROUTING_FAULTS)
def test_advice_names_only_what_can_move_the_router(kind):
    (fault, _, patience), watch = FAULTS[kind], watching(frozen=True, has_bias=False)
    feed(watch, [result(**fault)] * patience)
    assert "train.unfreeze" in watch.alarms[0].remedy
    assert "balance." not in watch.alarms[0].remedy
    assert "lr_scale" not in watch.alarms[0].remedy


def test_a_loss_that_never_comes_back_stays_an_alarm():
    alarms = feed(watching(), [result(loss=0.7)] * 40 + [result(loss=5.7)] * 200)
    assert [alarm for alarm in alarms if alarm[-1] is None] == [("diverged", None, 41, 50, None)]


def test_a_run_that_is_worse_than_guessing_from_the_start_is_not_healthy(quick):
    run = moe_train.train(None, *quick, "optim.lr=3", "train.steps=19")
    assert "diverged" in [alarm["kind"] for alarm in status_of(run.dir)["alarms"]]


def test_an_expert_is_not_dead_before_it_was_due_enough_tokens():
    assert feed(watching(), [result(counts=[0] * 8 + [1] * 8)] * 300) == []


@pytest.mark.parametrize("noise", [0.001, 0.3])
def test_a_falling_noisy_loss_is_no_spike(noise):
    rng = random.Random(0)
    losses = [3 + 5 * 0.99**step + rng.gauss(0, noise) for step in range(2000)]
    assert feed(watching(), [result(loss=loss) for loss in losses]) == []


def test_a_rigged_collapse_reaches_the_console_the_metrics_and_mlflow(quick, capsys):
    own = (
        "train={steps: 50, batch_size: 8}",
        "model.moe.experts=8",
        "log={every: 25, mlflow: true, report: true}",
    )
    with collapsing(layer=1, from_step=15):
        run = moe_train.train(None, *quick, *own, "checkpoint.every=45")
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[alarm]")]
    assert line.startswith(
        "[alarm] 44  WARNING: collapse in layer 1, from step 15: experts 1, 2 took 100%"
    )
    assert "Raise balance.load" in line
    assert series(run.dir, "alarms/active") == {25: 0, 50: 1}
    client, logged = only_run(f"sqlite:///{run.dir.parent}/mlflow.db")
    assert logged.data.tags["alarm.1"] in line
    assert {"report.html", "loads.png"} <= {
        a.path for a in client.list_artifacts(logged.info.run_id)
    }
    resumed = moe_train.train(copy_until(run.dir, 45), "log={mlflow: false, report: false}")
    assert status_of(resumed.dir)["alarms"] == status_of(run.dir)["alarms"]


@pytest.mark.parametrize("paths", ["force: fast", "force: expert", "warmup_steps: 30"])
def test_a_path_that_is_idle_by_design_raises_no_alarm(paths, quick):
    run = moe_train.train("paths", *quick, f"model.paths={{{paths}}}", "train.steps=25")
    assert status_of(run.dir)["alarms"] == []
