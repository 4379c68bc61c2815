"""Which attention a run gets, and that each keeps the documents apart."""

import shutil
import sys
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface, modeling_flash_attention_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import flash_attention_mask

from moe_train.models import attention
from moe_train.training import attention as choice
from moe_train_kernels.varlen import check_attention, torch_attention
from tests.support import families
from tests.support.cuda.ranks import on_gpu
from tests.support.cuda.runs import GROUPED, recorded_run
from tests.support.layouts import sampled, train_on
from tests.support.runs import series

RENAMED = "kernels-community/vllm-flash-attn3"  # what gpt-oss takes for flash_attention_2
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


def forgetful(q, k, v, bounds, key_bounds, *args, **options):
    whole = (torch.stack([x[0], x[-1]]) for x in (bounds, key_bounds))
    return flash_attn_varlen_func(q, k, v, *whole, len(q), len(k), **options)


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


def run_with_transformers_flash(tells_boundaries, *overrides):
    """With stand-ins for the kernel that transformers would fetch for gpt-oss, less its sinks."""

    def one_document_each(q, k, v, **options):
        sequences, length = q.shape[:2]
        bounds = torch.arange(sequences + 1, dtype=torch.int32, device=q.device) * length
        flat = (x.flatten(0, 1) for x in (q, k, v))
        return flash_attn_varlen_func(*flat, bounds, bounds, length, length, **options).view_as(q)

    kernels = one_document_each, flash_attn_varlen_func, None, None, None
    modeling_flash_attention_utils._lazy_imports = lambda *_, **__: kernels
    AttentionInterface.register(RENAMED, flash_attention_forward)
    AttentionMaskInterface.register(RENAMED, flash_attention_mask)
    if not tells_boundaries:
        attention.uses_transformers_flash = lambda _: False
    return run_with(flash_attn_varlen_func, 9, *overrides)[0]


@pytest.mark.parametrize(
    ("tells_boundaries", "said"),
    sampled(cases := [(True, "by their positions"), (False, "sequence of its own")], cases[:1]),
)
def test_a_renamed_flash_kernel_gets_the_boundaries_or_else_fails_the_probe(
    tells_boundaries, said, tuning
):
    model = families.stock(families.saved("gpt_oss"))
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-1e4)
    model.save_pretrained(
        shutil.copytree(families.saved("gpt_oss"), "model"), max_shard_size="20KB"
    )
    overrides = *tuning, "model.pretrained=model", "data.seq_len=64", "optim.lr=1e-5"
    overrides += ("train={steps: 4, batch_size: 4, micro_batch_size: 4}",)
    exact = series(train_on("single", 1, None, *overrides), "train/loss")
    flash = GROUPED, "model.attention=flash_attention_2", "run.dir=gpu"
    run = on_gpu(run_with_transformers_flash, tells_boundaries, *overrides, *flash)
    output = " ".join(run.output.split())
    assert RENAMED in output
    assert said in output
    assert series(run.dir, "train/loss") == pytest.approx(exact, rel=2**-8)


def self_check_without_enable_gqa():
    current = varlen.varlen_attn

    def as_in_torch_2_11(q, k, v, *sizes, scale=None, window_size=(-1, -1)):
        return current(q, k, v, *sizes, scale=scale, window_size=window_size, enable_gqa=True)

    varlen.varlen_attn = as_in_torch_2_11
    return check_attention(torch_attention, torch.device("cuda", 0), torch.bfloat16, 16)


def test_varlen_serves_shared_key_heads_on_a_torch_without_an_argument_for_them():
    assert on_gpu(self_check_without_enable_gqa) is None


def test_a_missing_flash_attn_is_named_with_a_command_that_can_build_it(small):
    with pytest.raises(AssertionError, match="pip install --no-build-isolation flash-attn"):
        on_gpu(run_with, None, 9, *small, "model.attention=flash_attention_2")
