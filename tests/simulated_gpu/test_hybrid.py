"""A hybrid on the simulated GPU: on fla-core's own kernels, and on PyTorch's ops without them."""

import sys

import pytest

from tests.families.tiny import saved
from tests.simulated_gpu.test_sampler import written
from tests.support.cuda.ranks import on_gpu
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.layouts import train_on
from tests.support.runs import series

SETTINGS = "train={steps: 4, batch_size: 2, micro_batch_size: 2}", "data.val_max_bytes=200"


def run_on(kernels, *overrides):
    if kernels == "missing":
        sys.modules["fla"] = None
        return recorded_run("single", None, *overrides)
    from fla.ops import gated_delta_rule as ops

    from tests.support.cuda import fla_kernels

    fla_kernels.install()
    if kernels == "forgetful":
        chunked = ops.chunk_gated_delta_rule
        ops.chunk_gated_delta_rule = lambda *x, cu_seqlens, **options: chunked(*x, **options)
    return recorded_run("single", None, *overrides)


@pytest.mark.parametrize(
    ("kernels", "taken"),
    [
        ("missing", "torch"),
        pytest.param("installed", "fla-core", marks=pytest.mark.matrix),
        pytest.param("forgetful", "torch", marks=pytest.mark.matrix),
    ],
)
def test_packed_documents_get_the_cpus_losses_and_gradients(kernels, taken, tuning):
    overrides = *tuning, *SETTINGS, f"model.pretrained={saved('qwen3_5_moe')}", "optim.lr=1e-4"
    exact = train_on("single", 1, None, *overrides)
    run = on_gpu(run_on, kernels, *overrides, GROUPED, "run.dir=gpu")
    summary = " ".join(run.output.split())
    assert f"attention (varlen), delta rule ({taken})" in summary
    assert "given their boundaries" in summary
    assert series(run.dir, "train/loss") == pytest.approx(series(exact, "train/loss"), rel=2**-8)
    assert series(run.dir, "grad/other") == pytest.approx(series(exact, "grad/other"), rel=0.1)
    if kernels == "missing":
        assert not any(wait.in_pass for wait in run.step.waits)


@pytest.mark.matrix
def test_a_gpu_draws_the_cpus_tokens_in_fp32():
    folder = saved("qwen3_next")
    assert on_gpu(written, folder, "cuda") == written(folder, "cpu")
