import copy
import json
import math
from pathlib import Path

import mlflow
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import moe_train
from tests.support.engines import LAYOUTS, wrap
from tests.support.layouts import sampled
from tests.support.models import norm, ragged_batch, split, tiny_model
from tests.support.own_models import Net, load_loss, router_logits
from tests.support.ranks import run_ranks

IDS = ragged_batch()["input_ids"]


def loss_of(model, ids):
    return cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])


def test_a_hand_made_loop_gets_true_metrics_and_trains_as_without_them(capsys):
    plain, model = Net(), Net(reentrant=False)
    seen = router_logits(block.ffn.gate for block in plain.blocks)
    (loss := loss_of(plain, IDS)).backward()
    with moe_train.Monitor(model, file="logs/metrics.jsonl") as monitor:
        for part in IDS.chunk(2):
            (loss_of(model, part) / 2).backward()
        with torch.no_grad():
            model(IDS)
        metrics = monitor.step(loss)

    counts = [x.topk(k).indices.flatten().bincount() for x, k in zip(seen, (2, 3), strict=True)]
    entropy = torch.special.entr(seen[1].softmax(1)).sum(1).mean() / torch.tensor(6).log()
    expected = {
        "train/loss": loss.item(),
        "moe/layer_0/max_load": counts[0].max().item() / (96 * 2 / 4),
        "moe/layer_1/max_load": counts[1].max().item() / (96 * 3 / 6),
        "moe/layer_1/entropy": entropy.item(),
        "moe/dead_experts": 0,
        "grad/router": norm(block.ffn.gate.weight.grad for block in plain.blocks),
        "grad/total": norm(parameter.grad for parameter in plain.parameters()),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert json.loads(Path("logs/metrics.jsonl").read_text()) == {"step": 1, **metrics}
    assert not {"aux/total", "train/lr"} & metrics.keys()
    assert not model._forward_hooks
    printed = capsys.readouterr().out
    for line in ("gradient norms", "utilisation", "router logits", "output logits", "[step] 1"):
        assert line in printed
    assert f"L1 {plain.blocks[1].ffn.gate.weight.norm():.3g}" in printed


def test_the_auxiliary_loss_of_the_last_pass_reaches_the_routers():
    model = Net()
    seen = router_logits(block.ffn.gate for block in model.blocks)
    monitor = moe_train.Monitor(model, balance={"load": 0.5, "z": 0})
    model(IDS)
    valid, router = IDS >= 0, model.blocks[0].ffn.gate.weight
    expected = (load_loss(seen[0], valid, 2) + load_loss(seen[1], valid, 3)) / 4
    gradients = (
        torch.autograd.grad(x, router, retain_graph=True) for x in (monitor.aux_loss(), expected)
    )
    torch.testing.assert_close(*gradients)


def on_two_ranks(layout):
    model = Net()
    wrapped, _, _ = wrap(model, LAYOUTS[layout], 2, model.blocks)
    monitor, losses = moe_train.Monitor(wrapped), []
    for number, part in enumerate(IDS.chunk(2)[dist.get_rank()].chunk(2)):
        losses.append(loss_of(wrapped, part))
        if layout in ("ddp", "fsdp"):
            (losses[-1] / 2).backward()
            continue
        wrapped.backward(losses[-1])
        if not number:
            with pytest.raises(RuntimeError, match="is_gradient_accumulation_boundary"):
                monitor.step()
            wrapped.step()
    return monitor.step(sum(losses) / 2)


@pytest.mark.parametrize("layout", sampled([(name,) for name in LAYOUTS], [("zero3",)]))
def test_two_ranks_report_what_one_process_does(layout):
    monitor = moe_train.Monitor(model := Net())
    (loss := loss_of(model, IDS)).backward()
    expected = monitor.step(loss)
    assert run_ranks(2, on_two_ranks, layout) == [pytest.approx(expected, rel=1e-5)] * 2


def test_a_collapse_raises_an_alarm_across_a_restart_and_reaches_mlflow(tmp_path, capsys):
    model, state = tiny_model("model.moe.experts=8"), None
    model.model.layers[1].mlp.gate.selection_bias[[2, 5]] = 9
    optimizer = torch.optim.SGD(model.parameters())
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    try:
        with mlflow.start_run() as run:
            for _ in range(2):
                with moe_train.Monitor(model, mlflow=True, diag_steps=1) as monitor:
                    monitor.load_state_dict(state or monitor.state_dict())
                    for _ in range(15):
                        batches = split(ragged_batch(), 2)
                        monitor.step(moe_train.train_step(model, batches, optimizer))
                    state = monitor.state_dict()
        history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "moe/max_load")
        tags = mlflow.get_run(run.info.run_id).data.tags
    finally:
        mlflow.set_tracking_uri(None)
    assert [(a.kind, a.layer, a.raised_step) for a in monitor.alarms] == [("collapse", 1, 30)]
    assert sorted((m.step, m.value) for m in history) == [(1, 4), (10, 4), (20, 4), (30, 4)]
    assert "experts 2, 5" in tags["alarm.1"]
    printed = capsys.readouterr().out
    assert "[alarm] 30  WARNING: collapse in layer 1" in printed
    assert printed.count("output logits") == 1


def test_a_call_at_the_wrong_moment_says_so():
    with pytest.raises(ValueError, match="no MoE layer"):
        moe_train.Monitor(torch.nn.Linear(2, 2))
    monitor = moe_train.Monitor(model := Net())
    with pytest.raises(RuntimeError, match="no forward pass"):
        monitor.step()
    model(IDS)
    with pytest.raises(RuntimeError, match="between backward and the step"):
        monitor.step()


def test_the_auxiliary_loss_is_not_given_twice():
    monitor = moe_train.Monitor(model := tiny_model())
    model(IDS, labels=IDS)
    with pytest.raises(RuntimeError, match="already has its auxiliary losses"):
        monitor.aux_loss()


def test_an_overflow_of_fp16_raises_no_alarm():
    monitor, scale = moe_train.Monitor(model := Net(), console=False), moe_train.LossScale(2.0**40)
    optimizer = torch.optim.SGD(model.parameters())
    step = moe_train.train_step(
        model, {"input_ids": IDS}, optimizer, precision="fp16", loss_scale=scale
    )
    monitor.step(step)
    with torch.autocast("cpu", torch.float16):
        loss = loss_of(model, IDS)
    (loss * scale.scale).backward()
    assert not math.isfinite(monitor.step(loss)["grad/total"])
    assert not step.applied
    assert monitor.alarms == []


def test_a_copy_of_the_model_is_not_observed():
    monitor = moe_train.Monitor(model := Net(), console=False)
    loss_of(model, IDS).backward()
    loss_of(copy.deepcopy(model), IDS[:2]).backward()
    counted = moe_train.Monitor(plain := Net(), console=False)
    loss_of(plain, IDS).backward()
    assert monitor.step() == counted.step()
