"""Options that change how fast a step runs, and not what it computes."""

import json

import pytest
import torch

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train_kernels import experts_native
from tests.support.families import saved
from tests.support.runs import series


def test_the_kernel_in_the_summary_is_the_one_that_trains(quick, capsys, monkeypatch):
    native = moe_train.train(None, *quick)
    assert "fused experts (native), chunked cross-entropy (native)" in capsys.readouterr().out
    monkeypatch.delattr(experts_native, "backward")
    plain = moe_train.train(None, *quick, "train.expert_kernel=torch")
    assert "fused experts (torch)" in capsys.readouterr().out
    assert series(plain.dir, "grad/total") == pytest.approx(
        series(native.dir, "grad/total"), rel=1e-5
    )
    with pytest.raises(AttributeError, match="backward"):
        moe_train.train(None, *quick)


def test_the_summary_says_why_experts_are_not_fused(tuning, capsys):
    moe_train.train(None, f"model.pretrained={saved('ernie4_5_moe')}", *tuning, "train.steps=1")
    assert "the model's own experts (they have another activation)" in capsys.readouterr().out


def test_a_kernel_that_cannot_run_here_is_refused(quick):
    with pytest.raises(UserError, match="native cannot run here: it is for fp32"):
        moe_train.train(None, *quick, "train={expert_kernel: native, precision: fp16}")


@pytest.mark.timeout(900)
def test_all_blocks_share_one_compiled_graph_however_the_routing_changes(quick):
    settings = *quick, "model.layers=3", "eval.every=2", "log.diag_steps=2", "optim.lr=0.02"
    expected = moe_train.train(None, *settings)
    assert len(set(series(expected.dir, "moe/max_load").values())) > 3
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled = moe_train.train(None, *settings, "train.compile=true")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    for name in ("train/loss", "grad/router"):
        assert series(compiled.dir, name) == pytest.approx(series(expected.dir, name), rel=1e-4)


def test_mfu_is_the_active_flops_over_the_peak(quick):
    metrics = moe_train.train(None, *quick, "log.peak_tflops=0.5").metrics
    attention, router, experts = 2 * 16 * 16 + 2 * 16 * 8 + 16 * 32, 4 * 16, 2 * 3 * 16 * 16
    flops = 6 * (2 * (attention + router + experts) + 16 * 300)
    assert metrics["train/mfu"] == pytest.approx(flops * metrics["train/tokens_per_sec"] / 0.5e12)


def test_the_trace_covers_the_chosen_steps(quick):
    folder = moe_train.train(None, *quick, "log.profile_steps=[2, 4]").dir
    events = json.loads((folder / "trace-rank0.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("moe_train::experts_backward") == 3 * 2


@pytest.mark.matrix
def test_bench_times_a_step_against_its_peers(quick, capsys):
    settings = [setting for setting in quick if not setting.startswith("train.steps")]
    settings += ["model.moe={top_k: 2, expert_size: 16}", "log.mlflow=true"]
    assert main(["bench", "step", *settings, "--rounds", "2"]) == 0
    lines = capsys.readouterr().out.strip().splitlines()[1:]
    assert [line[28:62].strip() for line in lines] == [
        "moe-train",
        "transformers",
        "transformers, allocator",
    ] * 2
