"""Multi-token prediction on the simulated GPU, against one process on the CPU."""

import pytest

from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, measured_and_planned, recorded_run
from tests.support.layouts import sampled, train_on
from tests.support.mtp import checkpoint
from tests.support.runs import series

JOBS = {"full": (), "lora": ("train.lora.rank=2",)}


def on_cpu_and_gpu(tuning, job, layout, precision):
    # Every expert is chosen, since rounding would flip a near tie.
    folder = checkpoint(hidden_size=32, num_experts_per_tok=4)
    overrides = *tuning, f"model.pretrained={folder}", "optim.lr=0.01", *JOBS[job]
    offload = "cpu" if job == "lora" else "auto"
    on_device = *overrides, GROUPED, f"train.precision={precision}", f"model.offload={offload}"
    run, *_ = on_gpus(1 if layout == "single" else 2, recorded_run, layout, None, *on_device)
    return train_on("single", 1, None, *overrides), run.dir


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [("full", "single"), ("full", "zero3+ep2"), ("full", "fsdp"), ("lora", "single")],
        [("full", "zero3+ep2")],
    ),
)
def test_a_hybrid_with_a_head_takes_the_same_five_steps(job, layout, tuning):
    expected, actual = on_cpu_and_gpu(tuning, job, layout, "fp32")
    for name in ("train/loss", "train/mtp_loss", "grad/total"):
        assert len(series(actual, name)) == 5
        assert series(actual, name) == pytest.approx(series(expected, name), rel=1e-5)


@pytest.mark.matrix
def test_in_bf16_it_starts_within_rounding_and_learns(tuning):
    """Later steps of so small a hybrid drift apart by a hundredth, also without a head."""
    expected, actual = on_cpu_and_gpu(tuning, "full", "zero3+ep2", "bf16")
    losses = series(actual, "train/mtp_loss")
    assert losses[1] == pytest.approx(series(expected, "train/mtp_loss")[1], rel=2**-9)
    assert losses[1] - losses[5] > 0.4


def test_heads_add_no_wait_to_a_step(small):
    overrides = *small, GROUPED, "train.precision=bf16", "model.mtp=2"
    run = on_gpu(recorded_run, "single", None, *overrides)
    assert not any(wait.in_pass for wait in run.step.waits.elements())


@pytest.mark.matrix
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_plan_is_within_15_percent_of_the_peak_with_heads(is_checkpointed, small):
    sizes = "model={hidden_size: 128, mtp: 2}", "data.seq_len=256", "train.micro_batch_size=8"
    overrides = *small, *sizes, f"train.activation_checkpointing={is_checkpointed}", GROUPED
    peak, planned = on_gpu(measured_and_planned, "ddp", *overrides, "train.precision=bf16")
    assert planned == pytest.approx(peak, rel=0.15)
