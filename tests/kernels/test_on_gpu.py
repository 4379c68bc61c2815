"""What only a GPU runs. `make check-gpu` has these on a real one, and CI on the simulated one."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb
from transformers.utils import is_flash_attn_2_available

from moe_train_kernels import Variant, few_tokens, linear_cross_entropy, varlen
from moe_train_kernels.cross_entropy import check_triton
from moe_train_kernels.linear import frozen_linear
from moe_train_kernels.norms import check_triton_norm, rms_norm, rotate
from moe_train_kernels.selection import check_backends
from tests.kernels.test_adapters import adapted, merged
from tests.kernels.test_experts import TOLERANCES, adapters, inputs

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]
GPU = torch.device("cuda", 0)


def assert_near_the_cpus_float64(ours, exact, inputs, dtype):
    """The output and the gradients, to within a few roundings."""
    results = []
    for op, place in ((ours, (GPU, dtype)), (exact, ("cpu", torch.float64))):
        own = [x.to(dtype).to(*place).requires_grad_() for x in inputs]
        output = op(*own)
        slopes = torch.linspace(1, 2, output.numel()).view_as(output).to(output)
        results.append([output, *torch.autograd.grad(output, own, slopes)])
    for found, wanted in zip(*results, strict=True):
        assert (found.cpu().double() - wanted).norm() < 2 * torch.finfo(dtype).eps * wanted.norm()


def test_every_kernel_passes_its_self_check(dtype):
    assert not any(check_backends(GPU, dtype, (3, 64, 32)).values())
    assert check_triton(GPU, dtype) is None
    assert check_triton_norm(GPU) is None
    assert few_tokens.check_triton(GPU, dtype, None) is None
    kernels = [varlen.torch_attention, varlen.flash_attention][: 1 + is_flash_attn_2_available()]
    for kernel in kernels:
        assert varlen.check_attention(kernel, GPU, dtype, 64) == varlen.why_unsuited(GPU, dtype, 64)


def test_the_expert_kernels_pass_theirs_as_gpt_oss(dtype):
    storage = dict.fromkeys(["interleaved", "transposed", "biased"], True)
    variant = Variant(alpha=1.702, limit=2.0, up_offset=1.0, **storage)
    assert not any(check_backends(GPU, dtype, (3, 64, 32), 0, variant).values())


@torch.no_grad()
def test_the_ops_on_a_few_tokens_are_replayed_by_a_graph_for_other_routes(dtype):
    hidden, indices, weights, *stacks = inputs(20, 64, 32, 3, 2, GPU)
    arguments = hidden.to(dtype), indices, weights, *stacks, *adapters(*stacks, 8, 8)
    matrix, a, b = (tensor[0] for tensor in (stacks[0], *arguments[5:7]))

    def step():
        return frozen_linear(adapted(*arguments), matrix, lora=(a, b))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    indices.copy_(indices.flip(0))
    graph.replay()
    exact = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in arguments]
    expected = merged(*exact) @ (matrix + b @ a).cpu().double().T
    assert (output.cpu() - expected).norm() < TOLERANCES[dtype] * expected.norm()


def test_the_loss_is_torchs_over_several_chunks_of_an_odd_vocabulary(dtype):
    torch.manual_seed(0)
    targets = torch.randint(5003, (11,)).where(torch.arange(11) % 4 > 0, -100)
    assert_near_the_cpus_float64(
        lambda x, weight: linear_cross_entropy(x, weight, targets.to(GPU), chunk_size=4),
        lambda x, weight: cross_entropy(x @ weight.T, targets, reduction="sum"),
        [torch.randn(11, 32), torch.randn(5003, 32) / 8],
        dtype,
    )


def test_the_norm_with_rotary_positions_is_transformers(dtype):
    torch.manual_seed(0)
    angles = torch.randn(1, 5, 8).repeat(1, 1, 2)
    rotation = angles.cos(), angles.sin()

    def stock(x, weight):
        normed = torch.func.functional_call(Qwen3RMSNorm(16, 1e-6), {"weight": weight}, x)
        return apply_rotary_pos_emb(normed, normed, *rotation, unsqueeze_dim=2)[0]

    assert_near_the_cpus_float64(
        lambda x, weight: rms_norm(x, weight, 1e-6, tuple(part.to(GPU) for part in rotation)),
        stock,
        [torch.randn(2, 5, 3, 16), torch.randn(16)],
        dtype,
    )


@pytest.mark.parametrize("width", [75, 512])
def test_the_norm_is_torchs_when_each_program_takes_several_tiles(dtype, width, monkeypatch):
    monkeypatch.setattr("moe_train_kernels.norms._MOST_PARTIAL_SUMS", 2)
    torch.manual_seed(0)
    assert_near_the_cpus_float64(
        lambda x, weight: rms_norm(x, weight, 1e-6),
        lambda x, weight: torch.rms_norm(x, [width], weight, 1e-6),
        [torch.randn(3, 13, width), torch.randn(width)],
        dtype,
    )


def test_rotary_positions_alone_are_transformers_with_other_positions_in_each_sequence(dtype):
    torch.manual_seed(0)
    angles = torch.randn(2, 5, 12).repeat(1, 1, 2)
    rotation = angles.cos(), angles.sin()
    assert_near_the_cpus_float64(
        lambda x: rotate(x, tuple(part.to(GPU) for part in rotation)),
        lambda x: apply_rotary_pos_emb(x, x, *rotation, unsqueeze_dim=2)[0],
        [torch.randn(2, 5, 3, 24)],
        dtype,
    )
