"""Runs with dynamic routing, from the command line and afterwards."""

import json
import re
import statistics
import sys
from pathlib import Path

import pytest

import moe_train
from moe_train.cli import main
from tests.support.families import saved
from tests.support.layouts import sampled
from tests.support.runs import REPOSITORY, series

LONGER = "train={steps: 120, batch_size: 16}", "optim={lr: 0.005, warmup_steps: 10}"


@pytest.fixture(scope="module")
def with_paths(quick, tmp_path_factory):
    own = (
        f"run.dir={tmp_path_factory.mktemp('paths')}",
        "model.paths={warmup_steps: 10, noise_steps: 30}",
    )
    return moe_train.train("paths", *quick, *LONGER, *own, "data.val_fraction=0.2")


def test_paths_hold_their_budget_in_training_and_without_noise(with_paths):
    costs = list(series(with_paths.dir, "paths/cost").values())
    assert costs[:10] == [1] * 10
    assert statistics.mean(costs[30:]) == pytest.approx(0.75, abs=0.03)
    assert statistics.stdev(costs[30:]) < 0.1
    assert with_paths.metrics["val/path_cost"] == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize("budget", sampled([(0,), (0.3,), (2,), (4,)], [(0.3,), (4,)]))
def test_evaluation_runs_at_another_budget(with_paths, budget):
    cost = moe_train.evaluate(with_paths.dir, budget=budget)["val/path_cost"]
    assert cost == pytest.approx(budget, abs=0.1)


def test_generation_runs_at_another_budget(with_paths):
    texts = [
        moe_train.generate(with_paths.dir, "1", max_new_tokens=40, budget=b) for b in (None, 0)
    ]
    assert texts[0] != texts[1]


def test_shuffling_learned_routes_raises_the_loss(with_paths, capsys):
    assert main(["eval", str(with_paths.dir), "--substitute", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["val/loss"] == pytest.approx(with_paths.metrics["val/loss"])
    for kind in ("experts", "paths"):
        assert found[f"substitute/{kind}/shuffle/rise"] > 0.05
        assert found[f"substitute/{kind}/shuffle/work"] == pytest.approx(1, abs=0.1)


def test_a_table_by_token_id_is_all_that_the_hash_router_knows(quick, capsys):
    run = moe_train.train(
        None, *quick, "model.moe.router=hash", "data={tokenizer: bytes, vocab_size: null}"
    )
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--substitute"]) == 0
    rises = dict(re.findall(r"experts +(\w+) +(\S+)", capsys.readouterr().out))
    assert float(rises.pop("token")) == 0
    assert len(rises) == 4


@pytest.mark.parametrize("router", ["relu", "expert_choice"])
def test_variable_k_routers_hold_their_mean(router, quick):
    own = f"model.moe={{router: {router}, experts: 8}}", "train.steps=160"
    run = moe_train.train(None, *quick, *LONGER, *own)
    means = list(series(run.dir, "moe/experts_per_token").values())
    assert statistics.mean(means[100:]) == pytest.approx(2, rel=0.1)


def test_the_step_line_shows_the_paths(quick, capsys):
    assert main(["train", "paths", *quick, "log.diag_steps=1", "log.sample_tokens=3"]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[step] 5")]
    labels = "cost", "fast", "standard", "expert", "deep", "ultra_deep", "complexity", "confidence"
    assert all(re.search(f"  {label} \\d", line) for label in labels)


def test_the_substitution_test_refuses_routers_that_it_cannot_reach(tuning):
    run = moe_train.train(None, f"model.pretrained={saved('olmoe')}", *tuning, "train.steps=1")
    with pytest.raises(moe_train.UserError, match="dense or has its own"):
        moe_train.evaluate(run.dir, substitute=True)


def test_an_impossible_request_exits_2_and_says_why(with_paths, finished_run, quick, capsys):
    forced = moe_train.train("paths", *quick, "model.paths.force=deep").dir
    dense = moe_train.train(None, *quick, "model.moe.experts=0").dir
    requests = {
        "from 0 (fast) to 4 (ultra_deep)": ["generate", with_paths.dir, "--budget", "5"],
        "is nan": ["eval", with_paths.dir, "--budget", "nan"],
        "trained with model.paths.enabled": ["eval", finished_run.dir, "--budget", "1"],
        "all take one path": ["eval", forced, "--budget", "1"],
        "this model is dense": ["eval", dense, "--substitute"],
        "No module named 'nowhere'": ["train", *quick, "model.moe.router=nowhere:Router"],
        "has no Router": ["train", *quick, "model.moe.router=json:Router"],
        "subclass of moe_train.Router": ["train", *quick, "model.moe.router=json:JSONDecoder"],
    }
    for cause, arguments in requests.items():
        assert main(list(map(str, arguments))) == 2
        assert cause in capsys.readouterr().err


def test_the_documented_router_trains_from_its_own_start_and_passes_verify(quick, monkeypatch):
    [example] = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/routing.md").read_text(), re.S
    )
    Path("my_router.py").write_text(example)
    monkeypatch.delitem(sys.modules, "my_router", raising=False)
    overrides = *quick, "model.moe.router=my_router:CosineRouter"
    run = moe_train.train(None, *overrides, "log.diag_steps=1")
    sharpness = moe_train.load_model(run.dir).model.layers[0].mlp.gate.sharpness
    assert 0 < (sharpness - 5).abs().max() < 0.1
    assert moe_train.verify(None, *overrides, layouts=["zero3"], steps=1).passed
