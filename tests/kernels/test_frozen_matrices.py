"""The expert op and the dense op on every form of a frozen matrix."""

from contextlib import contextmanager

import pytest
import torch

from moe_train_kernels import Variant, swiglu_experts
from moe_train_kernels.encoder import encode, quantize
from moe_train_kernels.formats import INT8, MXFP4, NF4, Encoding
from moe_train_kernels.linear import frozen_linear
from moe_train_kernels.matrices import Lent, Quantized, Scattered, decoded
from tests.kernels.test_adapters import adapted, merged
from tests.kernels.test_experts import (
    GPU,
    TOLERANCES,
    adapters,
    assert_matches_float64,
    every_backend,
    inputs,
    token_by_token,
    with_gradients,
)
from tests.kernels.test_formats import FORMATS, every_format


def flipped(matrix, format):
    rows = quantize(matrix.mT.contiguous(), format).rows
    return Quantized(rows, Encoding(format, matrix.shape[-2], is_flipped=True))


def on(op, matrices, **options):
    return lambda hidden, *routes: op(hidden, *routes[:2], *matrices, *routes[2:], **options)


def assert_counts_as_decoded(narrow, backend, arguments, variant=Variant()):  # noqa: B008
    dtype = arguments[0].dtype
    results = with_gradients(on(adapted, narrow, backend=backend, variant=variant), *arguments)
    exact = [decoded(matrix, dtype).cpu().double() for matrix in narrow]
    exact = [matrix.mT if variant.transposed else matrix for matrix in exact]
    assert_matches_float64(results, arguments, 1.5 * TOLERANCES[dtype], on(merged, exact))


def problem(width, inner, device="cpu", dtype=torch.float32):
    """Expert 1 is idle."""
    hidden, indices, weights, *matrices = inputs(12, width, inner, 3, 2, device, dtype)
    arguments = hidden, indices.where(indices != 1, 0), weights, *adapters(*matrices, 2, 2)
    return arguments, [matrix.detach() for matrix in matrices]


@every_backend
@pytest.mark.parametrize("format", [NF4, MXFP4, None], ids=["nf4", "mxfp4", "bf16"])
def test_narrow_weights_count_as_what_they_decode_to(backend, device, dtype, format):
    arguments, matrices = problem(128, 64, device, dtype)
    narrow = [quantize(m, format) if format else m.bfloat16() for m in matrices]
    assert_counts_as_decoded(narrow, backend, arguments)


@pytest.mark.parametrize(("backend", "device"), [("native", "cpu"), ("triton", GPU)])
@every_format
def test_each_format_is_read_both_ways_with_groups_cut_short(backend, device, format):
    """Rows of int8 at these widths leave their scales unaligned."""
    arguments, (gate_up, down) = problem(70, 38, device)
    narrow = [flipped(gate_up, format), quantize(down, format)]
    if format.per_byte == 1:
        narrow = [quantize(gate_up, format), flipped(down, format)]
    assert_counts_as_decoded(narrow, backend, arguments)


@pytest.mark.parametrize(
    ("backend", "device"), [("native", "cpu"), ("triton", GPU), ("grouped", GPU)]
)
@pytest.mark.parametrize("hold", [flipped, quantize])
def test_transposed_experts_may_be_stored_either_way(backend, device, hold):
    arguments, matrices = problem(64, 96, device)
    narrow = [hold(matrix.mT.contiguous(), NF4) for matrix in matrices]
    assert_counts_as_decoded(narrow, backend, arguments, Variant(transposed=True))


def scattered(stack, format, parts):
    pieces = [tuple(encode(x, format, 16) for x in matrix.chunk(parts)) for matrix in stack]
    return Scattered(pieces)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_scattered_pieces_give_the_bits_of_the_held_form(backend):
    arguments, (gate_up, down) = problem(160, 40)
    apart = [scattered(gate_up, FORMATS["fp8"], 2), scattered(down, FORMATS["fp8"], 1)]
    held = [
        Quantized(torch.stack([torch.cat([x.pack() for x in e]) for e in s.pieces]), s.encoding)
        for s in apart
    ]
    results = (with_gradients(on(adapted, x, backend=backend), *arguments) for x in (apart, held))
    assert all(map(torch.equal, *results))


class Lender(Lent):
    """Has NaN in place of the weight, but for the busy experts while they are borrowed."""

    def __init__(self, weight):
        self.weight = weight
        self.shape = weight.shape
        self.device = weight.device
        self.loans = []

    @contextmanager
    def borrow(self, busy, slots=0):
        self.loans.append((None if busy is None else busy.tolist(), slots))
        lent = self.weight.clone()
        if busy is not None:
            lent[~busy] = torch.nan
        yield lent
        lent.fill_(torch.nan)


@every_backend
def test_a_lent_stack_is_borrowed_for_its_busy_experts_each_way(backend, device, dtype):
    arguments, matrices = problem(32, 16, device, dtype)
    lenders = [Lender(matrix) for matrix in matrices]
    lent = with_gradients(on(adapted, lenders, backend=backend), *arguments)
    held = with_gradients(on(adapted, matrices, backend=backend), *arguments)
    assert all(map(torch.equal, lent, held))
    busy = [True, False, True]
    assert lenders[0].loans == lenders[1].loans == [(busy, 24)] * 2


def test_one_matrix_learns_beside_a_quantised_one():
    hidden, indices, weights, gate_up, down = inputs(12, 64, 32)
    narrow = quantize(gate_up.detach(), MXFP4)
    exact = narrow.decode(torch.float64)
    arguments = hidden, indices, weights, down
    results = with_gradients(on(swiglu_experts, [narrow]), *arguments)
    reference = on(token_by_token, [exact])
    assert_matches_float64(results, arguments, TOLERANCES[torch.float32], reference)


def test_quantised_weights_compile_as_one_graph():
    arguments, matrices = problem(64, 32)
    narrow = [quantize(matrix, MXFP4) for matrix in matrices]
    dense = quantize(torch.randn(64, 64), INT8)

    def layer(*arguments):
        return frozen_linear(on(adapted, narrow)(*arguments), dense)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for ours, eager in zip(
        *(with_gradients(f, *arguments) for f in (compiled, layer)), strict=True
    ):
        torch.testing.assert_close(ours, eager)


DENSE_FORMS = {
    "bf16": lambda matrix: matrix.bfloat16(),
    "held": lambda matrix: quantize(matrix, FORMATS["nvfp4"]),
    "flipped": lambda matrix: flipped(matrix, FORMATS["int4"]),
    "pieces": lambda m: Scattered([tuple(encode(x, INT8) for x in m.split(48))], is_stack=False),
}


@pytest.mark.parametrize("form", DENSE_FORMS)
@pytest.mark.parametrize("tokens", [0, 1, 150])
def test_the_dense_op_and_its_gradient_are_those_of_the_decoded_matrix(form, tokens):
    torch.manual_seed(0)
    device = "cpu" if form == "pieces" else GPU
    weight = DENSE_FORMS[form](torch.randn(80, 96, device=device))
    exact = decoded(weight, torch.float32).double()
    rows = torch.randn(2, tokens, 96, device=device, requires_grad=True)
    grad = torch.randn(2, tokens, 80, device=device)
    output = frozen_linear(rows, weight)
    output.backward(grad)
    torch.testing.assert_close(output.double(), rows.double() @ exact.T, atol=5e-5, rtol=0)
    torch.testing.assert_close(rows.grad.double(), grad.double() @ exact, atol=5e-5, rtol=0)


@pytest.mark.parametrize("tokens", [3, 40], ids=["fused", "decoded once"])
def test_tritons_dense_product_goes_through_a_matrix_both_ways(tokens):
    from moe_train_kernels import linear_triton

    torch.manual_seed(0)
    weight = quantize(torch.randn(70, 150, device=GPU), FORMATS["int4-zeros"])
    exact = weight.decode(torch.float64)
    for matrix, rows_are_depth in (exact, True), (exact.T, False):
        rows = torch.randn(tokens, len(matrix), device=GPU)
        output = linear_triton.product(rows, weight, rows_are_depth, block_rows=32)
        torch.testing.assert_close(output.double(), rows.double() @ matrix, atol=5e-5, rtol=0)
