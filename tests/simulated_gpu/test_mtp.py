"""Multi-token prediction in bf16 on the simulated GPU, against fp32 on the CPU."""

import pytest

from tests.support.cuda.ranks import on_gpu, on_gpus
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.layouts import sampled, train_on
from tests.support.mtp import checkpoint
from tests.support.runs import series

JOBS = {"full": (), "offloaded": ("train.lora.rank=2",)}


@pytest.mark.parametrize(
    ("job", "layout"),
    sampled(
        [("full", "single"), ("full", "zero3+ep2"), ("full", "fsdp"), ("offloaded", "single")],
        [("full", "zero3+ep2")],
    ),
)
def test_a_hybrid_with_a_head_takes_the_same_steps_within_rounding(job, layout, tuning):
    # Every expert is chosen, since rounding would flip a near tie.
    folder = checkpoint(hidden_size=32, num_experts_per_tok=4)
    overrides = *tuning, f"model.pretrained={folder}", "optim.lr=0.01", *JOBS[job]
    exact = train_on("single", 1, None, *overrides)
    offload = "model.offload=cpu" if job == "offloaded" else "model.offload=auto"
    on_device = *overrides, GROUPED, "train.precision=bf16", offload
    run, *_ = on_gpus(1 if layout == "single" else 2, recorded_run, layout, None, *on_device)
    losses = series(exact, "train/mtp_loss")
    assert losses[1] - losses[5] > 0.2  # so that a head that does not learn stands out
    for name in ("train/loss", "train/mtp_loss"):
        assert series(run.dir, name) == pytest.approx(series(exact, name), rel=2**-8)


def test_a_head_adds_no_wait_to_a_step(small):
    overrides = *small, GROUPED, "train.precision=bf16", "model.mtp=2"
    run = on_gpu(recorded_run, "single", None, *overrides)
    assert not any(wait.in_pass for wait in run.step.waits.elements())
