"""A run that computes shared prompts once takes the steps of one that repeats them."""

import logging
from unittest.mock import patch

import pytest
import torch

import moe_train
from moe_train.models import readout
from moe_train.objectives import preference
from moe_train.records import IGNORE
from tests.support.families import saved
from tests.support.layouts import assert_same_run, sampled, train_here
from tests.support.pairs import dpo_settings, pairs
from tests.support.ranks import run_ranks

SETTINGS = (
    "optim={name: sgd, lr: 0.05}",
    "train={steps: 3, batch_size: 6, micro_batch_size: 1, precision: fp32}",
    "balance={load: 0.3, z: 0.05}",
    "log.diag_steps=1",
    "dynamics.enabled=true",
)
FEATURES = {
    "full weights": (),
    "checkpointed LoRA": ("train={lora: {rank: 2, dropout: 0.2}, activation_checkpointing: true}",),
    "QLoRA": ("model.quantize=int8", "train.lora.rank=2"),
}
LAYOUTS = "single", "ddp", "fsdp", "zero1", "zero2", "zero3", "zero2+ep2", "fsdp+ep2"


def unevenly(objective, *arguments, prepare_apart=preference.DPO.prepare_apart):
    """Of three sequences, one is all padding and one shares nothing, so ranks differ in a pass."""
    batches = []
    for batch in prepare_apart(objective, *arguments):
        if batch.keys[0] % 3 == 0:
            nothing = torch.full_like(batch.targets, IGNORE)
            batch = batch._replace(valid=torch.zeros_like(batch.valid), targets=nothing)
        batches.append(batch.with_sharing(None) if batch.keys[0] % 3 == 1 else batch)
    return batches


def train_unevenly(layout, *overrides):
    with patch.object(preference.DPO, "prepare_apart", unevenly):
        return train_here(layout, None, *overrides)


@pytest.mark.parametrize(
    ("family", "feature", "layout"),
    sampled(
        [(f, name, x) for f in ("qwen3_moe", "gpt_oss") for name in FEATURES for x in LAYOUTS],
        [
            ("qwen3_moe", "QLoRA", "single"),
            ("gpt_oss", "checkpointed LoRA", "zero3"),
            ("qwen3_moe", "full weights", "fsdp+ep2"),
        ],
    ),
)
def test_dpo_takes_the_same_steps_and_logs_the_same_metrics(family, feature, layout, tuning):
    own = f"model.pretrained={saved(family)}", *tuning, *dpo_settings(pairs(40), pairs(6, 1))
    own += *SETTINGS, *FEATURES[feature]
    with patch.object(preference, "share_prefixes", lambda _, batch: batch):
        expected = train_unevenly("single", *own)
    if layout == "single":
        actual = train_unevenly(layout, *own)
    else:
        actual, _ = run_ranks(2, train_unevenly, layout, *own)
    assert_same_run(actual, expected)


def passes_in(*overrides):
    """Train, and return whether each pass shared, by the model that made it."""
    passes = {}

    def noting(model, batch, inputs_of=readout.packed_inputs):
        inputs = inputs_of(model, batch)
        passes.setdefault(model, []).append("sharing" in inputs)
        return inputs

    with patch.object(readout, "packed_inputs", noting):
        moe_train.train(None, *overrides, "train.steps=1")
    return list(passes.values())


def test_the_trained_model_and_its_frozen_reference_both_share(tuning):
    own = f"model.pretrained={saved('mixtral')}", *tuning, *dpo_settings(pairs(9), pairs(2, 1))
    assert [sum(passes) for passes in passes_in(*own)] == [3, 3]  # a step and two validations


def test_a_compiled_run_repeats_the_prompts_and_says_so(tuning, monkeypatch, caplog):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _: None)
    caplog.set_level(logging.INFO, "moe_train")
    own = f"model.pretrained={saved('mixtral')}", *tuning, *dpo_settings(pairs(9), pairs(2, 1))
    assert not any(map(any, passes_in(*own, "train.compile=true")))
    assert caplog.text.count("because of train.compile") == 1


def test_verify_replays_routes_where_another_split_computes_other_copies(tuning):
    own = f"model.pretrained={saved('mixtral')}", *tuning, *dpo_settings(pairs(40), pairs(2, 1))
    found = moe_train.verify(None, *own, layouts=["ddp"])
    assert [step.mismatches for step in found.layouts["ddp"]] == [[], [], []]
