"""The alarms of a run that learns from its own samples."""

import json

import pytest
import transformers

import moe_train
from moe_train.diagnostics.alarms import Watch
from moe_train.objectives.factory import make_objective
from tests.diagnostics.test_alarms import feed, result

HEALTHY = {"rl/entropy": 2.0, "rl/mismatch_kl": 1e-3, "rl/no_signal": 0.75, "train/reward": 0.5}


def watching():
    own = "model.pretrained=some/model", "objective={name: grpo, reward: exact}"
    config = moe_train.load_config(None, *own)
    objective = make_objective(config, transformers.LlamaConfig())
    return Watch(config.alarms, [config.model.moe] * 2, config.model.paths, objective=objective)


def steps(count, changes=()):
    return [result()._replace(routing=None, figures=HEALTHY | dict(changes))] * count


@pytest.mark.parametrize(
    ("kind", "metric", "harmless", "bad", "patience", "remedy"),
    [
        ("entropy_collapse", "rl/entropy", 0.21, 0.19, 10, "objective.temperature"),
        ("mismatch", "rl/mismatch_kl", 0.009, 0.011, 5, "objective.replay"),
        ("no_signal", "rl/no_signal", 0.9, 1.0, 10, "harder prompts"),
    ],
)
def test_a_lasting_fault_raises_its_alarm_also_after_a_resume(
    kind, metric, harmless, bad, patience, remedy
):
    first = watching()
    assert feed(first, steps(5) + steps(15, {metric: harmless})) == []
    resumed = watching()
    resumed.restore(json.loads(json.dumps(first.state())))
    alarms = feed(resumed, steps(patience, {metric: bad}), 21)
    assert alarms == [(kind, None, 21, 20 + patience, None)]
    assert remedy in resumed.alarms[0].remedy


def test_a_mismatch_that_was_there_from_the_start_has_not_grown():
    assert feed(watching(), steps(30, {"rl/mismatch_kl": 0.05})) == []
