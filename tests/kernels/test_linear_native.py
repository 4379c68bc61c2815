import pytest
import torch

from moe_train_kernels.linear_native import add_weight_gradient, trained_linear

# Tokens, outputs and inputs: one of each, too few columns for two threads, and several blocks.
SHAPES = [(1, 1, 1), (801, 7, 20), (33, 130, 50), (1030, 45, 1100)]


@pytest.mark.parametrize(("tokens", "outputs", "width"), SHAPES)
def test_a_trained_layer_has_the_results_and_gradients_of_float64(tokens, outputs, width):
    torch.manual_seed(0)
    inputs = torch.randn(tokens, 2, width).transpose(0, 1).requires_grad_()
    weight = torch.randn(outputs, width, requires_grad=True)
    upstream = torch.randn(tokens, 1).expand(2, tokens, outputs)
    results = [
        (output, *torch.autograd.grad(output, (inputs, weight), upstream))
        for output in (trained_linear(inputs, weight), inputs.double() @ weight.double().T)
    ]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "outputs", "width"), SHAPES)
def test_a_weights_gradient_is_added_up_in_fp32(tokens, outputs, width, dtype):
    torch.manual_seed(0)
    grad = torch.randn(tokens, outputs + 3).to(dtype)[:, :outputs]
    rows = torch.randn(tokens, width).to(dtype)
    total = torch.randn(outputs, width)
    exact = total + grad.double().T @ rows.double()
    add_weight_gradient(total, grad, rows)
    assert (total - exact).norm() <= 1e-6 * exact.norm()
