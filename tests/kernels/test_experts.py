import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu

from moe_train_kernels import swiglu_experts


def token_by_token(hidden, indices, weights, gate_up, down):
    output = torch.zeros_like(hidden) + 0 * sum(x.sum() for x in (hidden, weights, gate_up, down))
    for token, slots in enumerate(indices.tolist()):
        for slot, expert in enumerate(slots):
            if expert < len(down):
                gate, up = (gate_up[expert] @ hidden[token]).chunk(2)
                output[token] += weights[token, slot] * (down[expert] @ (silu(gate) * up))
    return output


def inputs(tokens=9, width=6, inner=5, experts=4, slots=2, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    shapes = (tokens, width), (tokens, slots), (experts, 2 * inner, width), (experts, width, inner)
    hidden, weights, gate_up, down = (torch.randn(s, dtype=dtype).requires_grad_() for s in shapes)
    return hidden, torch.randint(experts + 2, (tokens, slots)), weights, gate_up, down


def with_gradients(op, hidden, indices, *rest):
    output = op(hidden, indices, *rest)
    upstream = torch.linspace(-1, 2, output.numel(), dtype=torch.float64).view_as(output)
    return output, *torch.autograd.grad((output * upstream).sum(), (hidden, *rest))


@given(
    tokens=st.integers(0, 17),
    width=st.integers(1, 9),
    inner=st.integers(1, 7),
    experts=st.integers(1, 6),
    slots=st.integers(1, 4),
    seed=st.integers(0, 999),
    strided=st.booleans(),
)
def test_output_and_every_gradient_match_a_naive_loop(strided, **sizes):
    arguments = inputs(**sizes)
    if strided:
        arguments = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in arguments]
    torch.testing.assert_close(
        with_gradients(swiglu_experts, *arguments), with_gradients(token_by_token, *arguments)
    )


def test_autocast_computes_in_bf16_and_returns_fp32_gradients():
    arguments = inputs(tokens=40, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_gradients(swiglu_experts, *arguments)
    assert [x.dtype for x in actual] == [torch.bfloat16] + [torch.float32] * 4
    for ours, exact in zip(actual, with_gradients(token_by_token, *arguments), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_backward_keeps_only_the_inputs_the_order_and_the_first_product():
    arguments = inputs(tokens=64, width=32, inner=3)
    given_already = {x.data_ptr() for x in arguments}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        swiglu_experts(*arguments)
    extra = [tuple(x.shape) for x in saved if x.data_ptr() not in given_already]
    assert sorted(extra) == [(5,), (128,), (128, 6)]


def test_the_operator_is_registered_correctly():
    hidden, indices, weights, gate_up, down = inputs()
    experts, order = indices.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(5))
    checks = torch.library.opcheck(
        torch.ops.moe_train.experts, (hidden, weights, gate_up, down, order, bounds)
    )
    assert set(checks.values()) == {"SUCCESS"}


def test_wrong_shapes_and_negative_indices_are_refused():
    hidden, indices, weights, gate_up, down = inputs()
    with pytest.raises(ValueError, match=r"\[E, 2n, d\]"):
        swiglu_experts(hidden, indices, weights, gate_up.mT, down)
    with pytest.raises(IndexError, match="negative"):
        swiglu_experts(hidden, indices - 9, weights, gate_up, down)
