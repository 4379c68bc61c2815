"""LoRA and QLoRA on a real MoE, against stock peft. Speed and memory are a benchmark's."""

import json

import pytest

import moe_train
from tests.support.peft_peer import Peer
from tests.support.real import MODEL
from tests.support.runs import series

pytestmark = [pytest.mark.real, pytest.mark.timeout(7200), pytest.mark.usefixtures("downloaded")]

JOB = (
    f"model.pretrained={MODEL}",
    "train={lora: {rank: 8}, batch_size: 4, steps: 30}",
    "data={train: builtin, seq_len: 256, val_fraction: 0.003}",
    "optim.warmup_steps=3",
    "log={mlflow: false, report: false, sample_tokens: 0}",
)


def alarms_of(run):
    return json.loads((run.dir / "status.json").read_text())["alarms"]


def test_thirty_steps_end_where_peft_s_do_without_an_alarm():
    run = moe_train.train(None, *JOB, "checkpoint.every=15")
    losses = series(run.dir, "val/loss")
    assert losses[30] < losses[0] - 0.1
    assert not alarms_of(run)
    assert 0 < run.metrics["train/mfu"] < 1
    added = [path.stat() for path in run.dir.glob("*/step-000030/**/*")]
    assert sum(file.st_size for file in added if file.st_nlink == 1) < 0.4e9

    peer = Peer(*JOB, experts="grouped_mm")
    list(peer.steps())
    assert losses[30] == pytest.approx(peer.validation_loss(), abs=0.02)


class Collapse(moe_train.Callback):
    """From then on, one layer's router gives all experts the same score."""

    def before_step(self, run):
        if run.step == 8:
            with run.model() as model:
                model.model.layers[11].block_sparse_moe.router.weight.zero_()


def test_a_planted_collapse_raises_an_alarm_on_quantised_weights():
    own = "model.quantize=nf4", "train={steps: 45, batch_size: 2}", "data.seq_len=128"
    run = moe_train.train(None, *JOB, *own, f"train.callbacks=[{{class: '{__name__}:Collapse'}}]")
    assert 11 in [alarm["layer"] for alarm in alarms_of(run)]
