"""Shared prompts on a GPU: the CPU's results, with no wait inside a pass."""

import pytest

from tests.simulated_gpu.test_attention import flash_attn_varlen_func, run_with
from tests.simulated_gpu.test_waits import SHORT, assert_one_wait
from tests.support.cuda.ranks import on_gpu
from tests.support.cuda.runs import GROUPED
from tests.support.families import saved
from tests.support.layouts import sampled, train_on
from tests.support.pairs import dpo_settings, pairs
from tests.support.runs import series

CASES = [
    ("qwen3_moe", "varlen"),
    ("gpt_oss", "eager"),
    ("qwen3_moe", "sdpa"),
    ("deepseek_v3", "flash_attention_2"),
    ("mistral", "varlen"),  # upcycled into our own model, with a sliding window
]


@pytest.mark.parametrize(("family", "kernel"), sampled(CASES, CASES[:2]))
def test_dpo_gives_the_cpus_results_and_waits_once_a_step(family, kernel, tuning):
    own = f"model.pretrained={saved(family)}", *tuning, *dpo_settings(pairs(40), pairs(4, 1))
    own += SHORT, "optim.lr=1e-4"
    exact = train_on("single", 1, None, *own)
    flash = flash_attn_varlen_func if kernel == "flash_attention_2" else None
    named = "auto" if kernel == "eager" else kernel
    run, _ = on_gpu(run_with, flash, 9, *own, GROUPED, f"model.attention={named}", "run.dir=gpu")
    assert f"attention ({kernel})" in run.output
    assert_one_wait(run)
    launched = {event.place.split(":")[0] for event in run.step.launches.elements()}
    assert "moe_train.models.shared_attention" in launched
    launcher = flash.__module__ if flash else "moe_train_kernels.varlen"
    assert (launcher in launched) == (kernel not in ("eager", "sdpa"))
    for name, tolerance in {"train/loss": 2**-6, "grad/total": 2**-4}.items():
        assert series(run.dir, name) == pytest.approx(series(exact, name), rel=tolerance)
