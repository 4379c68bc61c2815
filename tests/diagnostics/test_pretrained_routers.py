"""A pretrained model's diagnostics, in our trainer and in others."""

import shutil
from unittest.mock import patch

import peft
import pytest
import torch
from transformers import Trainer, TrainingArguments

import moe_train
from moe_train.training import trainer
from tests.support.families import saved, stock
from tests.support.layouts import copy_until
from tests.support.mlflow import only_run
from tests.support.runs import lines_of, repeatable_lines, series, status_of

IDS = torch.arange(96).view(4, 24) * 7 % 251


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory, _private_cache):
    """A model in whose layers some expert takes every token."""
    folder = shutil.copytree(saved("mixtral"), tmp_path_factory.mktemp("lopsided") / "model")
    model = stock(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 3
        model.model.layers[0].mlp.gate.weight[:, 0] = torch.tensor([3, 0, 0, 0])
        model.model.layers[1].mlp.gate.weight[:, 0] = 0
    model.save_pretrained(folder, max_shard_size="20KB")
    return folder


def test_a_lopsided_start_raises_no_alarm_and_a_planted_collapse_does(lopsided, tuning):
    own = f"model.pretrained={lopsided}", "train={steps: 36, lora: {rank: 2}}", "log.report=true"
    steps, run_step = [], trainer.run_step

    def planting(engine, *arguments):
        steps.append(1)
        if len(steps) == 7:
            gate = engine.model.model.layers[1].mlp.gate
            gate.weight.data[:, 0] = torch.tensor([0, 3, 3, 0])
        return run_step(engine, *arguments)

    with patch.object(trainer, "run_step", planting):
        run = moe_train.train(None, *tuning, *own, "checkpoint.every=6", "checkpoint.keep=9")
    assert min(series(run.dir, "moe/layer_0/max_load").values()) == 2  # which is E / K
    [alarm] = status_of(run.dir)["alarms"]
    assert (alarm["kind"], alarm["layer"], alarm["first_step"]) == ("collapse", 1, 7)
    assert alarm["remedy"].startswith("The router is frozen")
    assert run.metrics["moe/layer_1/drift"] > 0.3 > 0.15 > run.metrics["moe/layer_0/drift"]
    assert run.metrics["val/routing_drift"] > 0.15

    healthy = moe_train.train(copy_until(run.dir, 6))
    assert status_of(healthy.dir)["alarms"] == []
    page = (healthy.dir / "report.html").read_text()
    for text in ("Healthy", "against how they began", "Routing drift", "loss at step 0"):
        assert text in page


def test_a_fine_tune_validates_once_at_step_0_and_trains_as_it_would_without(tuning, capsys):
    own = *tuning, f"model.pretrained={saved('mixtral')}", "checkpoint.every=2", "model.dropout=0.1"
    own += "eval={every: 1, patience: 1}", "recovery.max_rollbacks=1", "checkpoint.keep=9"
    own += ("optim.lr=0.01",)
    run = moe_train.train(None, *own)
    first = lines_of(run.dir)[0]
    assert (first["step"], first["val/routing_drift"]) == (0, 0)
    assert f"[eval] 0  loss {first['val/loss']:.4f}" in capsys.readouterr().out
    untrained = moe_train.train(None, *own, "optim.lr=0", "train.steps=1")
    assert untrained.metrics["val/loss"] == first["val/loss"]
    assert untrained.metrics["val/routing_drift"] == 0

    for step in (-1, 0, 2):  # before any checkpoint, and from two of them
        again = moe_train.train(copy_until(run.dir, step))
        assert repeatable_lines(again.dir) == repeatable_lines(run.dir)
    with patch.object(trainer.Evaluation, "is_due_at_start", lambda *_: False):
        without = moe_train.train(None, *own)
    assert series(without.dir, "train/loss") == series(run.dir, "train/loss")


@pytest.mark.matrix
def test_mlflow_gets_step_0_once_though_the_run_begins_twice(tuning):
    run = moe_train.train(None, *tuning, f"model.pretrained={saved('mixtral')}", "log.mlflow=true")
    shutil.rmtree(run.dir / "checkpoints")
    moe_train.train(run.dir)
    client, logged = only_run(f"sqlite:///{run.dir.parent}/mlflow.db")
    history = client.get_metric_history(logged.info.run_id, "val/loss")
    assert sorted((m.step, m.value) for m in history) == list(series(run.dir, "val/loss").items())


def test_a_run_from_another_starts_at_its_loss_and_one_from_scratch_has_no_step_0(
    finished_run, tuning
):
    run = moe_train.train(None, *tuning, f"run.init_from={finished_run.dir}", "train.steps=1")
    assert series(run.dir, "val/loss")[0] == pytest.approx(finished_run.metrics["val/loss"])
    assert "moe/drift" in run.metrics
    assert 0 not in series(finished_run.dir, "val/loss")
    assert not [name for name in finished_run.metrics if "drift" in name]


@pytest.mark.parametrize(("pretrained", "layers"), [(None, []), (False, [0, 1])])
def test_a_monitor_knows_a_loaded_model(pretrained, layers, lopsided):
    model = stock(lopsided).train()
    result = moe_train.train_step(model, {"input_ids": IDS}, torch.optim.SGD(model.parameters(), 0))
    with moe_train.Monitor(model, console=False, diag_steps=0, pretrained=pretrained) as monitor:
        metrics = [monitor.step(result) for _ in range(30)][-1]
    assert [alarm.layer for alarm in monitor.alarms] == layers
    assert metrics.get("moe/drift") == (None if layers else 0)


def test_the_trainer_s_checkpoints_hold_the_baseline():
    def train(resume):
        options = {"logging_steps": 1, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments("out", max_steps=3, per_device_train_batch_size=1, **options)
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        callbacks = [moe_train.RoutingCallback(diag_steps=0)]
        own = Trainer(stock(resume or saved("olmoe")), arguments, None, rows, callbacks=callbacks)
        own.train(resume)
        return own.state.log_history[2]["moe/drift"]

    assert 0 < train(None) == train("out/checkpoint-2")


def test_an_expert_s_gradient_norm_is_that_of_its_adapters_in_peft():
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    model = peft.get_peft_model(stock(saved("mixtral")), config).train()
    one = IDS[:1, :2]  # only its first token is scored, so two experts get no gradient
    callback = moe_train.RoutingCallback(diag_steps=0)
    model(input_ids=one, labels=one).loss.backward()
    squares = torch.zeros(2, 4)
    for name, parameter in model.named_parameters():
        if ".experts." in name and parameter.requires_grad:
            grad = parameter.grad.square()
            own = grad.view(4, -1).sum(1) if "lora_A" in name else grad.view(-1, 4).sum(0)
            squares[int(name.split(".")[4])] += own
    assert (squares > 0).sum(1).tolist() == [2, 2]
    model.zero_grad()
    options = {"max_grad_norm": 0, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    rows = [{"input_ids": one[0], "labels": one[0]}]
    arguments = TrainingArguments("out", max_steps=1, **options)
    Trainer(model, arguments, None, rows, callbacks=[callback]).train()
    torch.testing.assert_close(callback.result.routing.grad_norms.float(), squares.sqrt())


@pytest.mark.parametrize("targets", ["experts", "attention"])
def test_the_largest_expert_gradients_are_shown_where_experts_have_adapters(
    targets, tuning, capsys
):
    own = f"train.lora={{rank: 2, targets: {targets}}}", "train.steps=1", "log.diag_steps=1"
    run = moe_train.train(None, *tuning, f"model.pretrained={saved('mixtral')}", *own)
    lines = [line for line in capsys.readouterr().out.splitlines() if "largest expert" in line]
    norms = [float(word) for line in lines for word in line.split()[6::2]]
    assert len(norms) == (4 if targets == "experts" else 0)
    assert all(0 < norm < run.metrics["grad/experts"] for norm in norms)
