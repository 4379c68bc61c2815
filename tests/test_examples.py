import runpy
import sys

import with_trainer
from tests.support.ranks import run_ranks
from tests.support.runs import REPOSITORY, series, status_of


def run_own_loop():
    from moe_train.engines.zero.private import prepare_start

    prepare_start()  # or DeepSpeed spends a minute compiling
    runpy.run_path(str(REPOSITORY / "examples/own_loop.py"))["main"](steps=10)


def test_the_own_loop_learns_on_two_ranks(tmp_path):
    run_ranks(2, run_own_loop)
    (tmp_path / "runs/own-loop.jsonl").rename(tmp_path / "metrics.jsonl")
    losses = series(tmp_path, "train/loss")
    assert list(losses) == [1, 2, 10]
    assert losses[10] < losses[1] - 1


def test_the_trainer_logs_the_routing_and_the_bias_moves():
    trainer = with_trainer.main(steps=10)
    assert trainer.state.log_history[0]["moe/experts_per_token"] == 2
    assert trainer.model.model.layers[0].mlp.gate.selection_bias.any()


def test_the_parts_train_together(quick, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["my_parts.py", *quick, "run.dir=run"])
    runpy.run_path(str(REPOSITORY / "examples/my_parts.py"), run_name="__main__")
    assert status_of("run")["outcome"] == "finished"
    assert len(series("run", "aux/indecision")) == 5
