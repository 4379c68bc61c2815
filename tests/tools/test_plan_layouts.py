"""`plan`'s traffic against the bytes that ranks write, and its choice of a layout."""

import json
import re
import shlex

import psutil
import pytest

import moe_train
from moe_train.cli import main
from moe_train.config.named_layouts import parse_layout
from tests.support.layouts import sampled
from tests.support.ranks import run_ranks
from tests.support.runs import REPOSITORY, series

MODEL = "model={hidden_size: 128, heads: 4, moe: {experts: 16, top_k: 4, expert_size: 64}}"
BATCH = "data.seq_len=64", "train={batch_size: 16, micro_batch_size: 4, steps: 5}"
LARGE = "large", "model.layers=72", "train.activation_checkpointing=true"


class Written(moe_train.Callback):
    def before_step(self, run):
        self.before = psutil.Process().io_counters().write_chars

    def on_step(self, run, result):
        run.log({"written": psutil.Process().io_counters().write_chars - self.before})


def train_counting(layout, *overrides):
    base, experts, parts = parse_layout(layout)
    own = f"train={{expert_parallel: {experts}, sequence_parallel: {parts}}}"
    own = own, f"train.callbacks={__name__}:Written", "log.every=5"
    deepspeed = base if base.startswith("zero") else None
    return moe_train.train(None, *overrides, *own, deepspeed=deepspeed, fsdp=base == "fsdp").dir


@pytest.mark.parametrize(
    ("layout", "recompute"),
    sampled(
        [
            (layout, recompute)
            for layout in ("ddp", "fsdp", "zero1", "zero2+ep2", "zero3", "zero3+ep2+sp2")
            for recompute in (False, True)
        ],
        [("zero3+ep2+sp2", True)],
    ),
)
def test_the_traffic_is_what_a_rank_writes_to_its_sockets(layout, recompute, quick):
    own = *quick, MODEL, *BATCH, f"train.activation_checkpointing={recompute}"
    ranking = moe_train.plan(None, *own, ranks=2).ranking
    [planned] = [c.traffic for c in ranking if c.layout == layout]
    folder = run_ranks(2, train_counting, layout, *own)[0]
    assert planned.total == pytest.approx(series(folder, "written")[4], rel=0.1)
    if "+ep" in layout:
        assert planned.tokens == pytest.approx(series(folder, "exchange/bytes_sent")[5], rel=0.1)
        assert 1 <= series(folder, "exchange/imbalance")[5] < 2


def test_a_slow_network_keeps_the_experts_within_a_node_and_their_weights_off_it():
    plan = moe_train.plan(*LARGE, ranks=32, gpu_memory=80, network=1)
    by_name = {choice.layout: choice for choice in plan.ranking}
    assert parse_layout(plan.ranking[0].layout)[1] > 1
    assert plan.ranking[0].verdict == "fits"
    assert by_name["ddp"].verdict == "no"
    assert by_name["zero3+ep8"].traffic.weights < by_name["zero3"].traffic.weights / 3
    assert re.match(
        r"torchrun --nnodes 4 .* --nproc-per-node 8 -m moe_train train large", plan.command
    )


def test_only_split_sequences_fit_a_long_context_and_the_command_is_a_valid_one():
    long = "small", "data.seq_len=262144", "train.batch_size=4"
    need = min(c.memory.total for c in moe_train.plan(*long, ranks=4, device="cuda").ranking)
    plan = moe_train.plan(*long, ranks=4, gpu_memory=1.3 * need / 1e9)
    assert all(c.layout.endswith("+sp4") for c in plan.ranking if c.verdict != "no")
    launcher, settings = plan.command.split(" -m moe_train train ")
    assert launcher == "torchrun --nproc-per-node 4"
    overrides = [word for word in shlex.split(settings) if "=" in word]
    assert moe_train.load_config("small", *overrides).train.sequence_parallel == 4
    assert moe_train.plan(*long, ranks=4, gpu_memory=0.05 * need / 1e9).command is None


def test_the_command_prints_the_ranking_as_estimates(capsys):
    assert main(["plan", "tiny", "--ranks", "2"]) == 0
    out = capsys.readouterr().out
    assert "layouts, by estimates" in out
    assert "torchrun --nproc-per-node 2 -m moe_train train tiny" in out
    assert main(["plan", "tiny", "--ranks", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ranking"][0]["traffic"]["total"] > 0
    assert main(["plan", "tiny", "--network", "0"]) == 2


def test_fsdp_comes_before_offload_on_8_h100s():
    plan = moe_train.plan(REPOSITORY / "launch/30b/model.yaml", ranks=8, gpu_memory=80)
    assert plan.setting.layout == plan.ranking[0].layout == "fsdp+ep8"
    assert (plan.setting.verdict, plan.safer.layout) == ("tight", "zero3_offload+ep8")


@pytest.mark.parametrize("gpus", [8, pytest.param(64, marks=pytest.mark.matrix)])
def test_the_30b_example_fits_80_gb(gpus):
    example = REPOSITORY / "launch" / "30b"
    file = example / f"{gpus}-gpus.json"
    plan = moe_train.plan(example / "model.yaml", ranks=gpus, gpu_memory=80, deepspeed=file)
    assert 30e9 < plan.total_parameters < 31e9
    assert plan.fits[plan.deepspeed_layout].verdict == "fits"


def test_the_command_keeps_what_a_deepspeed_file_fixed_and_suits_every_stage(tmp_path):
    settings = {
        "train_batch_size": 64,
        "optimizer": {"type": "AdamW", "params": {"betas": [0.8, 0.9]}},
    }
    (tmp_path / "my.json").write_text(json.dumps(settings))
    dense = "tiny", "model.hidden_size=1024", "model.moe.experts=0"
    plan = moe_train.plan(*dense, deepspeed="my.json", ranks=2, gpu_memory=80)
    assert plan.command.endswith(f" train {' '.join(dense)} --deepspeed my.json")
    unsharded = 16 * plan.total_parameters / 1e9
    plan = moe_train.plan(*dense, deepspeed="my.json", ranks=2, gpu_memory=unsharded)
    assert "--deepspeed my.json" in [change.replaces for change in plan.setting.changes]
    words = shlex.split(plan.command)
    config = moe_train.load_config("tiny", *(word for word in words if "=" in word))
    assert (config.train.batch_size, config.optim.betas) == (64, (0.8, 0.9))
    staged = moe_train.plan(
        "tiny", "data.seq_len=255", "stages=[{step: 9, seq_len: 4096}]", ranks=2
    )
    assert not any("+sp" in choice.layout for choice in staged.ranking)


def test_fewer_sequences_than_ranks_are_split():
    plan = moe_train.plan("tiny", "train.batch_size=2", ranks=4, ranks_per_node=2, device="cpu")
    assert plan.command.startswith("torchrun --nproc-per-node 4")
    assert all("+sp" in choice.layout for choice in plan.ranking)
