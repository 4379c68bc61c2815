import json
import math
import os
import re
import shutil
import signal
import statistics
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient

import moe_train
from moe_train.analysis.report.measure import shared_measure
from moe_train.cli import main
from moe_train.routing.routers.hashed import HashRouter
from moe_train.tools.sweep.claim import claim_sweep
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.tools.sweep.space import Point, Range, dense_twin, read_space
from moe_train.training.request import read_request
from tests.support.runs import series, status_of


def without_speeds(table):
    return re.sub(r"[\d,]+ +(?=2 +Healthy)", "", table).split()


def test_a_grid_shares_its_data_survives_failures_ranks_and_resumes(quick, capsys, caplog):
    vary = (
        "--vary",
        "model.moe={top_k: 1},{top_k: 9}",
        "--case",
        "slow=optim.lr=1e-5",
        "--case",
        "fast=optim.lr=0.03",
    )
    arguments = ["sweep", *quick, "checkpoint.every=2", "run.dir=sweep", *vary, "--seeds", "2"]
    assert main(arguments) == 0
    table = capsys.readouterr().out
    assert caplog.text.index("will fail: model.moe.top_k is 9") < caplog.text.index("seed 0 failed")
    folders = {(f.name[:4], f.name[-1]): f for f in Path("sweep").glob("*seed*")}
    assert len(folders) == 4
    assert [line.split()[:2] for line in table.splitlines()[1:3]] == [["1", "fast"], ["2", "slow"]]
    losses = [series(folders["fast", seed], "val/loss")[5] for seed in "01"]
    loads = [series(folders["fast", seed], "moe/max_load")[5] for seed in "01"]
    assert table.splitlines()[1].split()[-6:-3] == [
        f"{statistics.mean(losses):.4f}",
        f"{statistics.stdev(losses):.4f}",
        f"{statistics.mean(loads):.2f}",
    ]
    assert table.count("choose top_k from 1 to 4") == 4
    assert "did not start" in Path("sweep/report.html").read_text()
    rows = [
        moe_train.describe_data(folder / "config.yaml", step=2).rows for folder in folders.values()
    ]
    assert rows == [rows[0]] * 4
    assert losses[0] != losses[1]

    killed = folders["fast", "1"]
    shutil.rmtree(killed / "checkpoints/step-000005")
    (killed / "status.json").write_text(json.dumps(status_of(killed) | {"outcome": None}))
    written = {path: path.stat().st_mtime_ns for path in Path("sweep").glob("*/metrics.jsonl")}
    assert main(arguments) == 0
    assert without_speeds(capsys.readouterr().out) == without_speeds(table)
    assert [path.parent for path, then in written.items() if path.stat().st_mtime_ns != then] == [
        killed
    ]
    assert main([*arguments, "train.steps=6"]) == 2
    assert "differs in train.steps" in capsys.readouterr().err


def test_trials_nest_under_one_mlflow_run_also_one_that_diverges(quick):
    own = "log.mlflow=true", "train.max_skipped_steps=2", "run.dir=sweep"
    done = moe_train.sweep(None, *quick, *own, vary={"optim.lr": [1e30, 0.01]})
    assert [(row.label, row.complete, row.health) for row in done.ranking] == [
        ("optim.lr=0.01", True, "Healthy"),
        ("optim.lr=1e+30", False, "Failed"),
    ]
    assert "not finite" in done.failures["optim.lr=1e+30, seed 0"]
    client = MlflowClient("sqlite:///sweep/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("moe-train").experiment_id])
    [parent] = [run.info for run in runs if "mlflow.parentRunId" not in run.data.tags]
    nested = [
        run.info.status for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.run_id
    ]
    assert (parent.status, sorted(nested)) == ("FINISHED", ["FAILED", "FINISHED"])
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(parent.run_id)]


def test_a_dense_baseline_trains_once_beside_routers_on_several_ranks(quick):
    vary = {"model.moe.router": "softmax,sigmoid"}
    done = moe_train.sweep(None, *quick, vary=vary, dense_baseline=True, deepspeed="zero2", ranks=2)
    runs = {row.label: row.runs[0] for row in done.ranking}
    assert runs.keys() == {"dense", "model.moe.router=softmax", "model.moe.router=sigmoid"}
    assert json.loads((runs["dense"] / "run.json").read_text())["facts"]["ranks"] == "2"
    assert not series(runs["dense"], "moe/entropy")


@pytest.mark.parametrize(
    "own",
    [
        ["tiny"],
        ["groups"],
        ["paths", "model.paths.budget=0.5"],
        ["base"],
        ["tiny", "model.moe.router=hash"],
    ],
    ids=str,
)
def test_the_dense_baseline_has_the_same_flops(own):
    dense = moe_train.plan(*own, *dense_twin(moe_train.load_config(*own)))
    assert dense.total_parameters == dense.active_parameters
    assert dense.flops_per_token == pytest.approx(moe_train.plan(*own).flops_per_token, rel=2e-3)


class OwnHashRouter(HashRouter):
    pass


@pytest.mark.parametrize(
    ("router", "like"), [(f"{__name__}:OwnHashRouter", "hash"), ("absent:Router", "softmax")]
)
def test_the_dense_baseline_counts_a_users_router_unless_it_does_not_learn(router, like):
    own, built_in = (moe_train.load_config("tiny", f"model.moe.router={r}") for r in (router, like))
    assert dense_twin(own) == dense_twin(built_in)


def test_a_search_prunes_what_falls_behind_and_goes_on_where_it_stopped(quick):
    settings = *quick, "train.steps=6", "eval.every=2", "run.dir=search"
    vary = {"optim.lr": "1e-5..3e-2:log", "model.layers": "1..2"}
    first = moe_train.sweep(None, *settings, vary=vary, trials=2)
    done = moe_train.sweep(None, *settings, vary=vary, trials=7)
    assert {row.label for row in first.ranking} < {row.label for row in done.ranking}
    assert sorted(row.label[0] for row in done.ranking) == list("1234567")
    pruned = [row for row in done.ranking if not row.complete]
    assert pruned == done.ranking[-len(pruned) :]
    for row in pruned:
        assert status_of(row.runs[0])["reason"] == "the search pruned it"
        assert max(series(row.runs[0], "train/loss")) < 6
    assert done.ranking[0].loss == min(row.loss for row in done.ranking if not math.isnan(row.loss))


def test_values_are_lists_or_ranges():
    space = read_space(
        {"a": "1, [2,3],{b: 4, c: 5}", "b": "1e-4..1e-2:log", "c": "2..8", "d": "../x"}, {}
    )
    expected = (
        ["1", "[2,3]", "{b: 4, c: 5}"],
        Range(1e-4, 1e-2, True, False),
        Range(2, 8, False, True),
        ["../x"],
    )
    assert tuple(space.values()) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "needs something to vary"),
        ("--vary optim.lrr=1,2", "the nearest is optim.lr"),
        ("--vary optim.lr", "must be NAME=..."),
        ("--vary optim.lr=1e-4..1e-2", "add --trials"),
        ("--vary optim.lr=0..1:log --trials 2", "above 0 with :log"),
        ("--vary run.seed=1,2", "use --seeds"),
        ("--case a=run.seed=5", "use --seeds"),
        ("--case a=optim.lr", "write key=value"),
        ("--seeds 0", "at least 1"),
        ("--case a=optim.lr=1 --vary optim.lr=2,3", "which --vary would replace"),
        ("model.moe.experts=0 --dense-baseline", "dense already"),
        ("--vary optim.lr=1,2 --metric loss", "must be val/NAME"),
        ("objective.name=masked --vary objective.mask_rate=0.1..0.5 --trials 2", "cannot steer"),
    ],
)
def test_a_sweep_that_cannot_start_exits_2(arguments, cause, capsys):
    assert main(["sweep", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_sweep_that_grows_gets_the_dense_baseline_of_its_new_size(quick):
    def dense_flops(top_k):
        done = moe_train.sweep(
            None, *quick, "run.dir=sweep", vary={"model.moe.top_k": [top_k]}, dense_baseline=True
        )
        return {row.label: status_of(row.runs[0])["flops_per_token"] for row in done.ranking}

    for top_k in (1, 4):
        flops = dense_flops(top_k)
        assert flops["dense"] == pytest.approx(flops[f"model.moe.top_k={top_k}"], rel=0.01)


def test_a_signal_to_the_sweep_saves_its_trial_and_ends_both(quick):
    def terminate_once_training():
        while not any(path.stat().st_size for path in Path("sweep").glob("*/metrics.jsonl")):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate_once_training, daemon=True).start()
    with pytest.raises(SystemExit) as stop:
        moe_train.sweep(None, *quick, "run.dir=sweep", "train.steps=5000", seeds=2)
    [trial] = Path("sweep").glob("*seed*")
    assert (stop.value.code, status_of(trial)["outcome"]) == (143, "stopped")


def test_vocabularies_are_ranked_by_bits_per_byte(quick):
    done = moe_train.sweep(None, *quick, "optim.lr=1e-5", vary={"data.vocab_size": [257, 380]})
    bits = [series(row.runs[0], "val/bits_per_byte")[5] for row in done.ranking]
    assert [row.score for row in done.ranking] == bits == sorted(bits)
    assert done.ranking[0].loss > done.ranking[1].loss  # which would have ranked them otherwise
    assert "Lowest bits per byte: data.vocab_size=380" in done.report.read_text()


@pytest.mark.parametrize(
    ("shared", "varied", "metric"),
    [
        ("data.train=a", "data.seq_len=64", "val/loss"),
        ("data.train=a", "data.tokenizer=bytes", "val/bits_per_byte"),
        ("data.train=a", "data.train=b", None),
        ("data.train=a data.val=v", "data.train=b", "val/bits_per_byte"),
        ("data.train=a data.val=v data.tokenizer=bytes", "data.train=b", "val/loss"),
        ("data.train=a objective.name=masked", "data.vocab_size=500", None),
        (
            "data.train=a objective.name=dpo model.pretrained=m",
            "objective.beta=1",
            "val/reward_accuracy",
        ),
    ],
)
def test_runs_are_ranked_only_by_a_metric_that_means_the_same_in_each(shared, varied, metric):
    configs = [moe_train.load_config(None, *shared.split(), *more) for more in ([], [varied])]
    measure = shared_measure(configs)
    assert (measure and measure.metric) == metric


def claimed(source, *overrides):
    request = read_request(source, overrides)
    plan = SweepPlan(request, request.draft.config, Path("sweep"), {}, {}, 2, None, False, None)
    with ExitStack() as held:
        return claim_sweep(plan, None, held)


def test_all_trials_start_from_the_checkpoint_that_the_parent_had_at_first(finished_run):
    parent = shutil.copytree(finished_run.dir, Path("parent").absolute())
    claimed(None, "run.init_from=parent")
    shutil.copytree(parent / "checkpoints/step-000006", parent / "checkpoints/step-000009")
    trial = claimed(None, "run.init_from=parent").trial_config(Point("base", ()))
    assert trial.run.init_from == str(parent / "checkpoints/step-000006")


def test_a_sweep_from_before_the_defaults_changed_goes_on_only_with_its_values():
    def claim(stored, *overrides):
        Path("sweep").mkdir(exist_ok=True)
        record = {"id": "0" * 32, "config": stored, "cases": {}, "search": None}
        Path("sweep/sweep.json").write_text(json.dumps(record))
        claimed({}, *overrides)

    claim({"train": {"steps": 500}}, "data.train=builtin")
    tuned = {"model": {"pretrained": "m"}, "train": {"steps": 500}}
    with pytest.raises(moe_train.UserError, match=r"optim.weight_decay \(0.1\)"):
        claim(tuned, "data.train=builtin", "model.pretrained=m", "train.steps=500")
