"""What a run keeps on the device, by the simulator's own count of the bytes."""

import re
from unittest.mock import patch

import pytest
import torch

from moe_train.engines import factory
from moe_train.engines.zero import engine as zero
from moe_train.models import builder
from moe_train.training import build
from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, measured_and_planned, recorded_run
from tests.support.layouts import sampled, train_here
from tests.support.runs import series
from tests.support.scaled_models import scaled, short_data

# Nearly all memory is activations.
HUNGRY = (
    GROUPED,
    "model={layers: 4, moe: {top_k: 4, expert_size: 256}}",
    "data.seq_len=32",
    "train={steps: 4, batch_size: 12, micro_batch_size: auto}",
    "data.val_fraction=0.01",
)
# Nearly all is experts.
HEAVY = GROUPED, "model={layers: 6, moe: {experts: 8, expert_size: 512}}", "train.steps=4"
EXPERT_WEIGHTS = 6 * 8 * 3 * 32 * 512


def with_capacity(capacity, function, *args):
    from tests.support.cuda.backend import memory

    memory.capacity = capacity
    return function(*args)


def test_auto_takes_a_micro_batch_that_fits_where_the_whole_batch_does_not(small):
    run = on_gpu(with_capacity, 18 * 10**6, recorded_run, "single", None, *small, *HUNGRY)
    assert 1 < int(re.search(r"micro-batch\(es\) x (\d+)", run.output)[1]) < 12
    assert 0.008 < series(run.dir, "train/peak_memory_gb")[4] <= 0.018
    assert series(run.dir, "train/peak_memory_gb")[3] == run.peak / 1e9

    advice = "(?s)OutOfMemoryError: CUDA.*\n *Try train.activation_checkpointing=true\\."
    whole = *small, *HUNGRY, "train.micro_batch_size=12"
    with pytest.raises(AssertionError, match=advice):
        on_gpu(with_capacity, 18 * 10**6, recorded_run, "single", None, *whole)


def bytes_held(layout, *overrides):
    """The most as the engine starts, and what the first forward pass adds and keeps."""
    found = {}

    def start_engine(*arguments):
        torch.cuda.reset_peak_memory_stats()
        engine = factory.start_engine(*arguments)
        forward = engine.forward

        def measured(*arguments):
            before, result = torch.cuda.memory_allocated(), forward(*arguments)
            found.setdefault("forward", torch.cuda.memory_allocated() - before)
            return result

        engine.forward = measured
        return engine

    def allocate(model, *arguments):
        builder.allocate(model, *arguments)
        found["allocated"] = torch.cuda.max_memory_allocated()

    with (
        patch.object(build, "start_engine", start_engine),
        patch.object(zero, "allocate", allocate),
    ):
        train_here(layout, None, *overrides, "train.steps=1")
    return found


def test_a_forward_pass_under_fsdp_keeps_no_copy_of_the_experts(small):
    found, _ = on_gpus(2, bytes_held, "fsdp", *small, *HEAVY)
    assert found["forward"] < 2 * EXPERT_WEIGHTS / 2


def test_deepspeed_starts_from_16_bit_weights(small):
    found, _ = on_gpus(2, bytes_held, "zero2", *small, *HEAVY)
    assert found["allocated"] == pytest.approx(2 * EXPERT_WEIGHTS, rel=0.1)


@pytest.mark.matrix
def test_ddp_accumulates_gradients_in_its_buckets_and_not_beside_them(small):
    whole, split = (
        on_gpus(2, recorded_run, "ddp", None, *small, *HEAVY, f"train.micro_batch_size={size}")[0]
        for size in (4, 2)
    )
    assert split.peak < whole.peak + 4 * EXPERT_WEIGHTS / 4


QLORA = "model.quantize=nf4"
OFFLOAD = "model.offload=cpu"
CHECKPOINTING = "train.activation_checkpointing=true"
TRITON = "train.expert_kernel=triton"
JOBS = [
    ("qwen3_moe", None, (TRITON,)),
    ("qwen3_moe", None, (QLORA, GROUPED)),
    ("qwen3_moe", "fp8", (OFFLOAD, TRITON)),
    ("gpt_oss", "mxfp4", (CHECKPOINTING, TRITON, "data.seq_len=128")),
    ("glm4_moe", "int4", (OFFLOAD, CHECKPOINTING, TRITON)),
]


@pytest.mark.parametrize(("family", "form", "job"), sampled(JOBS, JOBS[-1:]))
def test_plan_is_within_15_percent_of_a_fine_tunes_peak(family, form, job, tuning, tmp_path):
    quiet = [override for override in tuning if not override.startswith("data.")]
    lora = f"model.pretrained={scaled(family, form)}", "train.lora.rank=2", "train.steps=4"
    overrides = *quiet, *short_data(tmp_path), *lora, "data.seq_len=16", *job
    peak, planned = on_gpu(measured_and_planned, "single", *overrides)
    assert planned == pytest.approx(peak, rel=0.15)
