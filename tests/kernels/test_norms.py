import pytest
import torch
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from moe_train_kernels.norms import rms_norm, rotate, square_sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # fused, and not
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("shape", [(2, 50, 3, 2), (3, 5, 1, 22), (1, 7, 2, 64), (0, 3, 2, 4)])
def test_the_norm_and_its_gradients_are_transformers_own(shape, rotated, dtype):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, *shape, dtype=dtype)
    stock = Qwen3RMSNorm(shape[-1], eps=0.01).to(dtype)
    torch.nn.init.normal_(stock.weight)
    angles = torch.randn(1, shape[1], shape[-1] // 2, dtype=dtype).repeat(1, 1, 2)
    rotation = (angles.cos(), angles.sin()) if rotated else None
    expected = stock(x.requires_grad_())
    if rotated:
        expected, _ = apply_rotary_pos_emb(expected, expected, *rotation, unsqueeze_dim=2)
    results = [
        (y, *torch.autograd.grad(y, (x, stock.weight), upstream))
        for y in (rms_norm(x, stock.weight, 0.01, rotation), expected)
    ]
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("width", [22, 64])
def test_a_bf16_input_gets_gradients_within_its_rounding(width, rotated, weight_dtype):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 2, 50, 3, width).bfloat16()
    weight = torch.randn(width).to(weight_dtype)
    angles = torch.randn(1, 50, width // 2).repeat(1, 1, 2)
    rotation = (angles.cos(), angles.sin()) if rotated else None
    ours = rms_norm(x.requires_grad_(), weight.requires_grad_(), 0.01, rotation)
    assert ours.dtype == (torch.bfloat16 if rotated else weight_dtype)
    exact = torch.rms_norm(x.double(), [width], weight.double(), 0.01)
    if rotated:
        exact, _ = apply_rotary_pos_emb(exact, exact, *rotation, unsqueeze_dim=2)
    results = [(y, *torch.autograd.grad(y, (x, weight), upstream)) for y in (ours, exact)]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 2**-8 * expected.norm()


@torch.no_grad()
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_gradients_the_norm_takes_either_dtype(dtype, weight_dtype):
    torch.manual_seed(0)
    x = torch.randn(70, 250, 2, dtype=dtype)[..., 0]
    stock = Qwen3RMSNorm(250, eps=0.01).to(weight_dtype)
    torch.nn.init.normal_(stock.weight)
    expected = stock(x.to(torch.promote_types(dtype, weight_dtype)))
    torch.testing.assert_close(rms_norm(x, stock.weight, 0.01), expected)


@torch.no_grad()
def test_without_gradients_the_rotation_is_transformers_own():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 5, 2, 22), torch.ones(22)
    angles = torch.randn(1, 5, 11).repeat(1, 1, 2)
    rotation = angles.cos(), angles.sin()
    expected = apply_rotary_pos_emb(x, Qwen3RMSNorm(22, 0.01)(x), *rotation, unsqueeze_dim=2)
    torch.testing.assert_close((rotate(x, rotation), rms_norm(x, weight, 0.01, rotation)), expected)


@pytest.mark.parametrize("shape", [(1, 3_000_001), (5, 7), (0, 4), (2, 0)])
def test_sums_of_squares_keep_their_precision(shape):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        square_sums([rows]), rows.double().square().sum(1), rtol=2e-7, atol=0
    )


def test_sums_of_squares_of_several_matrices_lie_end_to_end():
    matrices = [
        torch.tensor([[3.0, 4.0], [1.0, 0.0]]),
        torch.full((1, 1001), 3.0, dtype=torch.bfloat16),
        torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T,
    ]
    assert square_sums(matrices).tolist() == [25, 1, 9009, 10, 20]
