"""Which attention a run gets, and that each keeps the documents apart."""

import sys
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import varlen

from moe_train.models import attention
from moe_train.training.setup import attention as choice
from tests.support import families
from tests.support.cuda.ranks import on_gpu
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.layouts import sampled, train_on
from tests.support.runs import series

SETTINGS = GROUPED, "train={steps: 4, batch_size: 2}", "model={init_std: 0.3, moe: {top_k: 4}}"


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False,
):  # fmt: skip
    """flash-attn's signature, over torch's copy of the same kernel."""
    assert deterministic == torch.are_deterministic_algorithms_enabled()
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = window_size[0], 0 if causal else window_size[1]
    return varlen.varlen_attn(
        q, k, v, *sizes, scale=softmax_scale, window_size=window, enable_gqa=True
    )


def run_with(flash, capability, *overrides):
    """And the number of graphs that were compiled, none of which may break."""
    from tests.support.cuda.runtime import properties

    properties.major = capability
    if flash:
        sys.modules["flash_attn"] = ModuleType("flash_attn")
        sys.modules["flash_attn"].flash_attn_varlen_func = flash
        attention.is_flash_attn_2_available = choice.is_flash_attn_2_available = lambda: True
    counter, compile_module = CompileCounterWithBackend("aot_eager"), torch.nn.Module.compile
    with patch.object(
        torch.nn.Module, "compile", lambda m: compile_module(m, backend=counter, fullgraph=True)
    ):
        return recorded_run("single", None, *overrides), counter.frame_count


def forgetful(q, k, v, bounds, *args, **options):
    whole = torch.stack([bounds[0], bounds[-1]])
    return flash_attn_varlen_func(q, k, v, whole, whole, len(q), len(q), **options)


@pytest.fixture(scope="module")
def exact(small, tmp_path_factory):
    folder = f"run.dir={tmp_path_factory.mktemp('exact')}"
    return series(train_on("single", 1, None, *small, *SETTINGS, folder), "train/loss")


@pytest.mark.parametrize(
    ("name", "flash"),
    sampled(
        cases := [("varlen", None), ("flash_attention_2", flash_attn_varlen_func), ("sdpa", None)],
        cases[:2],
    ),
)
def test_all_blocks_share_one_graph_and_give_the_cpus_losses(name, flash, small, exact):
    asked = "model.attention=sdpa" if name == "sdpa" else "model.attention=auto"
    options = asked, "train={compile: true, deterministic: true}"
    run, graphs = on_gpu(run_with, flash, 9, *small, *SETTINGS, *options)
    assert f"attention ({name})" in run.output
    # transformers gives sdpa no mask in a batch where each row is one document.
    assert graphs == (2 if name == "sdpa" else 1)
    assert series(run.dir, "train/loss") == pytest.approx(exact, rel=2**-8)


def test_a_kernel_that_mixes_documents_is_left_out_or_refused(small):
    run, _ = on_gpu(run_with, forgetful, 9, *small, *SETTINGS)
    assert "attention (varlen)" in run.output
    with pytest.raises(AssertionError, match=r"flash_attention_2 cannot run here: it is .* away"):
        on_gpu(run_with, forgetful, 9, *small, *SETTINGS, "model.attention=flash_attention_2")


def test_a_gpu_from_before_ampere_trains_in_fp16_on_sdpa(small, exact):
    overrides = *small, *SETTINGS, "train.expert_kernel=torch"
    run, _ = on_gpu(run_with, flash_attn_varlen_func, 7, *overrides)
    assert "attention (sdpa)" in run.output
    assert "precision   fp16" in run.output
    assert series(run.dir, "train/loss") == pytest.approx(exact, rel=2**-9)


def test_a_family_that_the_kernels_do_not_suit_keeps_its_own_attention(tuning):
    overrides = *tuning, "train.steps=4", f"model.pretrained={families.saved('gemma2')}"
    run, _ = on_gpu(run_with, flash_attn_varlen_func, 9, *overrides)
    assert "attention (eager)" in run.output
    with pytest.raises(AssertionError, match=r"model\.attention=varlen cannot serve"):
        on_gpu(run_with, None, 9, *overrides, "model.attention=varlen")
