"""A DeepSpeed file's optimizer and scheduler, against DeepSpeed's own engine on the same file."""

import json
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.config.layout import launched_layout
from moe_train.optim.optimizers import new_optimizer
from moe_train.optim.schedules import learning_rate
from moe_train.training.request import read_request
from tests.support import events
from tests.support.ranks import run_ranks
from tests.support.runs import series

STEPS = 12
ADAM = {"lr": 0.02, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.3, "torch_adam": True}
RANGE = {"warmup_min_lr": 0.003, "warmup_max_lr": 0.05}
SHAPES = [
    ("WarmupLR", {}),
    ("WarmupLR", RANGE),
    ("WarmupDecayLR", {"total_num_steps": STEPS}),
    ("WarmupDecayLR", {"total_num_steps": 8, **RANGE}),
    ("WarmupDecayLR", {"total_num_steps": 3, **RANGE}),
    ("WarmupCosineLR", {"total_num_steps": 30}),
    ("WarmupCosineLR", {"total_num_steps": 3}),
    ("WarmupCosineLR", {"total_num_steps": 8, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
]
WARMUPS = [
    {},
    {"warmup_num_steps": 1},
    {"warmup_num_steps": 4},
    {"warmup_num_steps": 4, "warmup_type": "linear"},
]


def file_with(scheduler, params, optimizer="AdamW", **adam):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": optimizer, "params": ADAM | adam},
        "scheduler": {"type": scheduler, "params": params},
    }


def small_model():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2)


def loss_of(model):
    return model(torch.ones(3)).square().sum()


def by_deepspeed(files):
    """For each file: the learning rate in force at each update, and the last weights."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    found = []
    for file in files:
        model, rates = small_model(), []
        engine, *_ = deepspeed.initialize(model=model, config=file)
        engine.basic_optimizer.register_step_pre_hook(
            lambda optimizer, *_, rates=rates: rates.append(optimizer.param_groups[0]["lr"])
        )
        for _ in range(2 * STEPS):
            engine.backward(loss_of(engine))
            engine.step()
        found.append((rates, model.weight.detach()))
    return found


def by_us(file):
    optim = read_request(None, (), launched_layout(file, fsdp=False)).draft.config.optim
    model, rates = small_model(), [learning_rate(optim, n + 1, STEPS) for n in range(STEPS)]
    groups = [{"params": list(model.parameters()), "weight_decay": optim.weight_decay}]
    optimizer = new_optimizer(optim, groups, {})
    for optimizer.param_groups[0]["lr"] in rates:
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return rates, model.weight.detach()


def test_the_rates_and_the_updates_are_those_of_deepspeeds_engine():
    files = [file_with(kind, params | warmup) for kind, params in SHAPES for warmup in WARMUPS]
    files += [
        file_with("WarmupLR", WARMUPS[1], optimizer, **mode)
        for optimizer in ("Adam", "AdamW")
        for mode in ({}, {"adam_w_mode": True}, {"adam_w_mode": False})
    ]
    [expected] = run_ranks(1, by_deepspeed, files)
    for file, (rates, weight) in zip(files, expected, strict=True):
        our_rates, our_weight = by_us(file)
        assert our_rates == pytest.approx(rates, rel=1e-12, abs=0), file
        torch.testing.assert_close(our_weight, weight, rtol=0, atol=1e-6)


def train_and_ask_deepspeed(automatic, filled, overrides):
    [(rates, _)] = by_deepspeed([filled])
    return moe_train.train(None, *overrides, deepspeed=automatic).dir, rates


def test_a_run_fills_auto_from_its_config_and_keeps_the_schedule_without_the_file(quick):
    params = {"warmup_min_lr": 0, "warmup_max_lr": 0.01, "warmup_num_steps": 3}
    filled = file_with("WarmupDecayLR", params | {"total_num_steps": STEPS})
    scheduler = {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(filled["scheduler"]["params"], "auto"),
    }
    automatic = {
        "scheduler": scheduler,
        "zero_optimization": {"stage": 2, "round_robin_gradients": True},
    }
    Path("ds.json").write_text(json.dumps(automatic))
    overrides = *quick, "optim={lr: 0.01, warmup_steps: 3}", f"train.steps={STEPS}"
    [(folder, rates)] = run_ranks(1, train_and_ask_deepspeed, "ds.json", filled, overrides)
    assert list(series(folder, "train/lr").values()) == pytest.approx(rates, rel=1e-6)
    stored = moe_train.load_config(folder).optim
    assert [learning_rate(stored, n + 1, STEPS) for n in range(STEPS)] == pytest.approx(rates)


def train_on_zero3(*overrides):
    return moe_train.train(None, *overrides, deepspeed="zero3").dir


def test_zero3_goes_on_after_a_skipped_step_with_a_small_output_matrix(quick):
    table, settings = events.write(Path("events.csv")), "data.events.inputs=[action]"
    overrides = events.overrides(quick, table, settings, "optim.lr=1e30")
    [folder] = run_ranks(1, train_on_zero3, *overrides)
    assert series(folder, "train/skipped_steps")[5] >= 3
