import random

import pytest
import torch
from torch.nn.functional import silu

from moe_train_kernels import swiglu_experts
from moe_train_kernels.destinations import Passes
from moe_train_kernels.slots import sort_slots
from moe_train_kernels.variants import SWIGLU

GPU = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}
CASES = [
    ("torch", "cpu", torch.float64),
    ("torch", GPU, torch.bfloat16),
    ("native", "cpu", torch.float32),
    ("native", "cpu", torch.bfloat16),
    ("grouped", GPU, torch.float32),
    ("grouped", GPU, torch.bfloat16),
    ("triton", GPU, torch.float32),
    ("triton", GPU, torch.float16),
    *([("triton", GPU, torch.bfloat16)] if GPU == "cuda" else []),  # wrong in the interpreter
]
every_backend = pytest.mark.parametrize(("backend", "device", "dtype"), CASES, ids=str)


def token_by_token(hidden, indices, weights, gate_up, down):
    rows = [0 * sum(x.sum() for x in (hidden, weights, gate_up, down)).expand(hidden.shape)[:0]]
    for token, slots in enumerate(indices.tolist()):
        row = 0 * hidden[token]
        for slot, expert in enumerate(slots):
            if expert < len(down):
                gate, up = (gate_up[expert] @ hidden[token]).chunk(2)
                row = row + weights[token, slot] * (down[expert] @ (silu(gate) * up))
        rows.append(row[None])
    return torch.cat(rows)


def inputs(tokens=9, width=6, inner=5, experts=4, slots=2, device="cpu", dtype=torch.float32):
    """A third of the slots are empty."""
    torch.manual_seed(tokens)
    shapes = (tokens, width), (tokens, slots), (experts, 2 * inner, width), (experts, width, inner)
    scales = 1, 1, width**-0.5, inner**-0.5
    hidden, weights, gate_up, down = (
        (torch.randn(shape) * scale).to(device, dtype).requires_grad_()
        for shape, scale in zip(shapes, scales, strict=True)
    )
    indices = torch.randint(experts + (experts + 1) // 2, (tokens, slots), device=device)
    return [hidden, indices, weights, gate_up, down]


def adapters(gate_up, down, *ranks):
    """A and B for each of the two."""
    return [
        (torch.randn(len(m), *shape) / max(shape[1], 1) ** 0.5).to(m).requires_grad_()
        for m, rank in zip((gate_up, down), ranks, strict=True)
        for shape in ((rank, m.shape[2]), (m.shape[1], rank))
    ]


def with_gradients(op, hidden, indices, *rest, **options):
    output = op(hidden, indices, *rest, **options)
    upstream = (torch.arange(output.numel()) * 7 % 13 - 6).view_as(output).to(output) / 8
    return output, *torch.autograd.grad(output, (hidden, *rest), upstream)


def assert_matches_float64(results, arguments, tolerance, reference=token_by_token):
    exact = [x.detach().cpu() for x in arguments]
    exact = [x.double().requires_grad_() if x.is_floating_point() else x for x in exact]
    for ours, theirs in zip(results, with_gradients(reference, *exact), strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu() - theirs).norm() <= tolerance * max(theirs.norm(), 1)


@every_backend
@pytest.mark.parametrize("seed", range(12))
def test_output_and_every_gradient_match_a_float64_loop(backend, device, dtype, seed):
    rng = random.Random(seed)
    tokens = [0, 1, 150][seed] if seed < 3 else rng.randint(2, 40)
    sizes = rng.randint(1, 80), rng.randint(1, 80), rng.randint(1, 7), rng.randint(1, 4)
    arguments = inputs(tokens, *sizes, device, dtype)
    if seed % 3 == 2:  # one crowded expert, and one idle
        arguments[1] = arguments[1].where(arguments[1] > 2, 1 % sizes[2])
    if seed == 3:
        arguments[1] += 99  # every slot is empty
    if seed % 2:
        arguments = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in arguments]
    results = with_gradients(swiglu_experts, *arguments, backend=backend)
    assert_matches_float64(results, arguments, TOLERANCES[dtype])


@every_backend
def test_results_repeat_bit_for_bit(backend, device, dtype):
    arguments = inputs(70, 32, 16, 3, 3, device, dtype)
    arguments[1] = torch.rand(70, 4, device=device).topk(3).indices
    first, second = (with_gradients(swiglu_experts, *arguments, backend=backend) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("backend", ["auto", "torch", "grouped", "triton"])
def test_autocast_computes_in_sixteen_bits_and_returns_fp32_gradients(backend):
    arguments = inputs(40, 24, 9, device=GPU)
    with torch.autocast(GPU, torch.float16):
        results = with_gradients(swiglu_experts, *arguments, backend=backend)
    assert [x.dtype for x in results] == [torch.float16] + [torch.float32] * 4
    assert_matches_float64(results, arguments, TOLERANCES[torch.float16])


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_threads_that_share_a_crowded_expert_give_the_same_sums(threads):
    arguments = inputs(500, 19, 35, 5, 3)
    arguments[1][:, :2] = 2
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = with_gradients(swiglu_experts, *arguments, backend="native")
    finally:
        torch.set_num_threads(before)
    assert_matches_float64(results, arguments, TOLERANCES[torch.float32])


def test_the_native_op_keeps_nans_and_survives_huge_values():
    arguments = inputs()
    arguments[1] %= 4
    arguments[0].data[0] *= 1e4
    assert_matches_float64(with_gradients(swiglu_experts, *arguments), arguments, 1e-5)
    arguments[0].data[1, 0] = torch.nan
    assert swiglu_experts(*arguments).isnan().all(1).tolist() == [False, True] + [False] * 7


@every_backend
@pytest.mark.parametrize("trained", [None, [True, False, True, True, False], "none"], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_passes_and_frozen_experts_give_the_gradients_of_a_loop(
    backend, device, dtype, trained, shared
):
    def thrice(op, hidden, indices, weights, *matrices, **options):
        """Expert 2 is busy only in a later pass, expert 3 never, and the last pass is empty."""
        first = op(hidden, indices.where(indices // 2 != 1, 0), weights, *matrices, **options)
        second = op(
            first[:9], indices[:9].where(indices[:9] != 3, 2), weights[:9], *matrices, **options
        )
        return torch.cat(
            [first, second, op(second[:0], indices[:0], weights[:0], *matrices, **options)]
        )

    hidden, indices, weights, *matrices = inputs(40, 20, 7, 5, 3, device, dtype)
    exact = [x.detach().cpu().double().requires_grad_() for x in (hidden, weights, *matrices)]
    expected = thrice(token_by_token, exact[0], indices.cpu(), *exact[1:])
    expected = list(torch.autograd.grad(expected.sum(), exact))
    options = {"backend": backend, "passes": Passes() if shared else None}
    if trained == "none":
        matrices, expected = [matrix.detach() for matrix in matrices], expected[:2]
    elif trained:
        options["trained"] = torch.tensor(trained, device=device)
        expected[2:] = [grad * torch.tensor(trained)[:, None, None] for grad in expected[2:]]
    output = thrice(swiglu_experts, hidden, indices, weights, *matrices, **options)
    actual = torch.autograd.grad(output.sum(), [hidden, weights, *matrices][: len(expected)])
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.cpu() - theirs).norm() <= 2 * TOLERANCES[dtype] * theirs.norm()


def test_backward_keeps_only_the_inputs_the_order_and_the_first_product():
    arguments = inputs(tokens=64, width=32, inner=3)
    given_already = {x.data_ptr() for x in arguments}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        swiglu_experts(*arguments)
    extra = [tuple(x.shape) for x in saved if x.numel() and x.data_ptr() not in given_already]
    assert sorted(extra) == [(5,), (128,), (128, 6)]


def test_the_operator_is_registered_correctly():
    hidden, indices, weights, *matrices = inputs()
    small = *adapters(*matrices, 2, 3), torch.empty(4, 0)
    tensors = hidden, weights, *small, *matrices, *sort_slots(indices, 4)
    numbers = [*SWIGLU.numbers(), 0.0, 0.0, 2.0, 1.0]  # no encodings, and the adapters' scales
    arguments = list(tensors), None, "auto", numbers
    assert set(torch.library.opcheck(torch.ops.moe_train.experts, arguments).values()) == {
        "SUCCESS"
    }


def test_wrong_shapes_and_negative_indices_are_refused():
    hidden, indices, weights, gate_up, down = inputs()
    with pytest.raises(ValueError, match=r"\[E, 2n, d\]"):
        swiglu_experts(hidden, indices, weights, gate_up.mT, down)
    with pytest.raises(IndexError, match="negative"):
        swiglu_experts(hidden, indices - 9, weights, gate_up, down)
