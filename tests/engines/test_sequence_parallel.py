"""What is particular to split sequences. The other files here have it among their layouts."""

import pytest
import torch
from transformers import LlamaConfig

import moe_train
from moe_train.config.deepspeed_file import read_deepspeed
from moe_train.config.layout import Layout
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.models.builder import empty_model
from moe_train.models.isolation import why_unsplit
from moe_train.training.build import build_parts
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from tests.support.families import SIZES, saved
from tests.support.layouts import assert_same_run, sampled, train_on
from tests.support.runs import series

SGD = "optim={name: sgd, lr: 0.3}", "train.steps=3", "balance={load: 0.3, z: 0.05}"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "parts", "attention"),
    sampled(
        [(4, 1, 2, "auto"), (6, 3, 2, "sdpa"), (8, 2, 4, "auto"), (6, 2, 3, "auto")],
        [(6, 3, 2, "sdpa")],
    ),
)
def test_key_heads_need_not_divide_and_stages_and_probes_follow(
    heads, kv_heads, parts, attention, quick
):
    own = (
        f"model={{heads: {heads}, kv_heads: {kv_heads}, head_size: 4, attention: {attention}}}",
        "model={init_std: 0.2, moe: {noise: 0.5, capacity_factor: 1.1}}",
        "data.seq_len=24",
        "stages=[{step: 3, seq_len: 48, batch_size: 1}]",
        "dynamics.enabled=true",
    )
    expected = train_on("single", 1, None, *quick, *SGD, *own)
    assert min(series(expected, "moe/dropped").values()) > 0
    actual = train_on(f"ddp+sp{parts}", parts, None, *quick, *SGD, *own)
    assert_same_run(actual, expected)
    assert moe_train.evaluate(actual) == pytest.approx(moe_train.evaluate(expected), rel=1e-5)


@pytest.mark.matrix
def test_a_sliding_window_reaches_across_ranks(tuning):
    own = f"model.pretrained={saved('mistral')}", *tuning, *SGD
    assert_same_run(train_on("fsdp+sp2", 2, None, *own), train_on("single", 1, None, *own))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.seq_len=33", r"must divide the sequence length \(33\)"),
        ("stages=[{step: 2, seq_len: 35}]", r"must divide the sequence length \(35\)"),
        ("model.dropout=0.1", "cannot run with model.dropout"),
        ("model.attention=eager", "cannot run with model.attention=eager"),
        ("objective.name=masked", "cannot serve attention that is not causal"),
        ("objective.name=moe_train:Objective", "loss needs whole sequences.*is_tokenwise"),
        ("gpt_oss", "cannot serve this family's attention"),
    ],
)
def test_what_cannot_be_split_is_refused(setting, message, quick, tuning):
    own = (*quick, setting) if "=" in setting else (*tuning, f"model.pretrained={saved(setting)}")
    with pytest.raises(UserError, match=message):
        build_parts(
            resolve(read_request(None, own).on_layout("ddp+sp2", 2)), Ranks(torch.device("cpu"))
        )


def test_a_rope_that_follows_the_last_position_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert "RoPE" in why_unsplit(empty_model(LlamaConfig(**SIZES, rope_parameters=rope)))


@pytest.mark.parametrize("total", [{}, {"train_batch_size": 16}, {"train_batch_size": 8}])
def test_a_deepspeed_files_micro_batch_counts_a_groups_sequences(total):
    file = read_deepspeed(
        {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, **total}
    )
    workload = read_request(None, ("train.sequence_parallel=2",), Layout(4, file)).draft
    assert (workload.config.train.batch_size, workload.batching) == (8, (2, 2, 2, 2))
