"""The C++ kernels' reading of stored matrices, against the reference decoder in torch."""

import ctypes
import mmap

import pytest
import torch

from moe_train_kernels import Variant, linear_native, swiglu_experts
from moe_train_kernels.encoder import encode, quantize
from moe_train_kernels.formats import BYTE_CODES, MXFP4, NVFP4, Encoded, Encoding, Format
from moe_train_kernels.matrices import Quantized, Scattered, decoded
from moe_train_kernels.native import PRODUCT_DTYPES
from tests.kernels.test_adapters import adapted, merged
from tests.kernels.test_experts import (
    TOLERANCES,
    adapters,
    assert_matches_float64,
    inputs,
    with_gradients,
)
from tests.kernels.test_formats import FORMATS, every_format
from tests.kernels.test_frozen_matrices import on

every_dtype = pytest.mark.parametrize("dtype", PRODUCT_DTYPES, ids=str)


def dense(*pieces):
    return Scattered([pieces], is_stack=False)


def assert_reads_exactly(matrix, dtype):
    """A product with the identity matrix shows each weight, in either direction."""
    expected = decoded(matrix, dtype)
    outputs, width = matrix.shape
    forward = linear_native.product(torch.eye(width, dtype=dtype), matrix, is_backward=False)
    backward = linear_native.product(torch.eye(outputs, dtype=dtype), matrix, is_backward=True)
    assert torch.equal(forward.T, expected)
    assert torch.equal(backward, expected)


@every_dtype
@every_format
def test_weights_are_decoded_to_the_bit(format, dtype):
    torch.manual_seed(0)
    sizes = torch.logspace(-6, 1, 41)[:, None]  # the least are subnormal in fp16
    matrix = torch.randn(41, 310) * sizes
    assert_reads_exactly(quantize(matrix, format), dtype)
    assert_reads_exactly(dense(*(encode(x, format, 6) for x in matrix.split(21))), dtype)


@pytest.mark.parametrize("width", [608, 616], ids=["whole steps", "whole words"])
@pytest.mark.parametrize(
    "format",
    [
        *(FORMATS[name] for name in ("nf4", "mxfp4", "nvfp4", "int4")),
        Format("e2m1", "e4m3", 16, has_global_scale=True),
        Format("nf4", "e8m0", 32),
        Format("nf4", "e4m3", 0, is_high_first=True, rounding="bf16"),
    ],
    ids=["nf4", "mxfp4", "nvfp4", "int4", "unrounded", "fine levels", "high first"],
)
def test_four_bit_rows_become_a_panels_columns_to_the_bit(format, width):
    torch.manual_seed(0)
    # Each part has its own global scale. In the held form, one changes within a vector of rows.
    parts = [torch.randn(rows, width) * size for rows, size in ((48, 1.0), (20, 0.3), (44, 7.0))]
    parts = [part * torch.logspace(-2, 0, width) for part in parts]
    held = [quantize(part, format) for part in parts]
    joined = Quantized(torch.cat([x.rows for x in held]), held[0].encoding)
    assert_reads_exactly(joined, torch.float32)
    assert_reads_exactly(dense(*(encode(part, format) for part in parts)), torch.float32)


def test_rounding_to_bf16_is_right_at_ties_and_beside_powers_of_two():
    endings = torch.tensor([0, 1, 2, 0x7FFF, 0x8000, 0x8001, 0xFFFD, 0xFFFE, 0xFFFF])
    bits = (torch.arange(0x3F80, 0x4000)[:, None] << 16 | endings).int()
    scales = bits.view(torch.float32).view(-1, 4)
    ones_and_minus_ones = torch.full((len(scales), 32), 0xA2, dtype=torch.uint8)
    format = Format("e2m1", "fp32", 16, rounding="bf16")
    assert_reads_exactly(dense(Encoded(format, ones_and_minus_ones, scales)), torch.float32)


@pytest.mark.parametrize("tokens", [*range(17, 32), 64, 65])
def test_any_number_of_tokens_is_shared_among_tiles_and_deep_slabs(tokens):
    torch.manual_seed(0)
    matrix = quantize(torch.randn(80, 2176) / 47, NVFP4)
    given = torch.randn(tokens, 2176)
    result = linear_native.product(given, matrix, is_backward=False)
    expected = given.double() @ matrix.decode(torch.float64).T
    assert (result - expected).norm() <= TOLERANCES[torch.float32] * expected.norm()


@every_dtype
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_plain_pieces_are_cast_as_torch_casts_them(stored, dtype):
    torch.manual_seed(0)
    wider = (torch.randn(41, 80) * torch.logspace(-7, 2, 80)).to(stored)
    assert_reads_exactly(dense(*wider[:, 3:].split(21)), dtype)


@pytest.mark.parametrize("codes", BYTE_CODES)
def test_every_byte_has_its_level_even_if_that_is_no_number(codes):
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    matrix = dense(Encoded(Format(codes, "fp32", 0), every_byte, torch.ones(256, 1)))
    levels = linear_native.product(torch.ones(1, 1), matrix, is_backward=False)
    expected = matrix.decode(torch.float32).T
    torch.testing.assert_close(levels, expected, rtol=0, atol=0, equal_nan=True)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 4, 29, 400])
def test_a_deep_dense_product_is_right_for_few_tokens_and_for_many(tokens, dtype):
    torch.manual_seed(0)
    for is_flipped in False, True:
        rows = quantize(torch.randn(70, 1090) / 33, FORMATS["int4-zeros"]).rows
        matrix = Quantized(rows, Encoding(FORMATS["int4-zeros"], 1090, is_flipped))
        exact = matrix.decode(dtype).double()
        for is_backward, operand in (False, exact.T), (True, exact):
            given = torch.randn(tokens, len(operand) + 1, dtype=dtype)[:, 1:]
            result = linear_native.product(given, matrix, is_backward)
            expected = given.double() @ operand
            assert (result - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "variant"),
    [
        (3, 1090, 150, Variant()),
        (3, 34, 1090, Variant(transposed=True)),
        pytest.param(400, 1090, 18, Variant(), marks=pytest.mark.matrix),
        (20, 34, 550, Variant(transposed=True)),
    ],
    ids=["few", "few, turned", "crowded", "turned"],
)
def test_deep_experts_give_the_same_bits_in_every_form(tokens, width, inner, variant, dtype):
    hidden, indices, weights, *matrices = inputs(tokens, width, inner, 2, 2, dtype=dtype)
    arguments = hidden, indices * (tokens < 400), weights, *adapters(*matrices, 3, 5)
    is_flipped = variant.transposed  # as gpt-oss is stored
    apart = [
        Scattered([tuple(encode(x, MXFP4) for x in m.chunk(2)) for m in stack.detach()], is_flipped)
        for stack in matrices
    ]
    held = [
        Quantized(quantize(stack.detach(), MXFP4).rows, pieces.encoding)
        for stack, pieces in zip(matrices, apart, strict=True)
    ]
    options = {"backend": "native", "variant": variant}
    results = [with_gradients(on(adapted, x, **options), *arguments) for x in (apart, held)]
    assert all(map(torch.equal, *results))
    exact = [x.decode(torch.float64) for x in held]
    reference = on(merged, [x.mT if is_flipped else x for x in exact])
    assert_matches_float64(results[0], arguments, 1.5 * TOLERANCES[dtype], reference)


@every_dtype
@pytest.mark.parametrize("variant", [Variant(), Variant("gelu")], ids=["paired", "by rows"])
def test_a_pass_without_gradients_gives_the_same_bits(variant, dtype):
    hidden, indices, weights, *matrices = inputs(450, 34, 18, 2, 2, dtype=dtype)
    stacks = [Scattered([(matrix,) for matrix in stack.detach()]) for stack in matrices]

    def output(hidden):
        routed = hidden, indices, weights.detach()
        return swiglu_experts(*routed, *stacks, backend="native", variant=variant)

    assert torch.equal(output(hidden.detach()), output(hidden.detach().requires_grad_()))


def fenced(tensor, is_readable):
    """Return a copy that ends where a page begins whose reading crashes the process."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    copy = pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    closed = pages[size:] if is_readable else pages
    start, length = ctypes.c_void_p(closed.data_ptr()), ctypes.c_size_t(len(closed))
    assert ctypes.CDLL(None).mprotect(start, length, 0) == 0
    return copy


@every_dtype
@pytest.mark.parametrize(
    ("format", "rows_per_scale", "width", "inner"),
    [
        (FORMATS["int4-zeros"], 16, 550, 38),
        (FORMATS["fp8"], 16, 550, 38),
        (None, 1, 550, 38),
        (NVFP4, 1, 544, 48),
    ],
)
@pytest.mark.parametrize("tokens", [2, 30])
def test_no_byte_of_an_idle_expert_or_beyond_a_piece_is_read(
    tokens, format, rows_per_scale, width, inner, dtype
):
    hidden, indices, weights, *matrices = inputs(tokens, width, inner, 3, 2, dtype=dtype)
    arguments = hidden, indices.where(indices != 1, 0), weights, *adapters(*matrices, 2, 2)

    def results(place):
        def piece(matrix, is_busy):
            if format is None:
                return place(matrix.bfloat16(), is_busy)
            parts = encode(matrix, format, rows_per_scale)
            return Encoded(*(place(x, is_busy) if torch.is_tensor(x) else x for x in parts))

        stacks = [
            Scattered([(piece(matrix, e != 1),) for e, matrix in enumerate(stack.detach())])
            for stack in matrices
        ]
        return with_gradients(on(adapted, stacks, backend="native"), *arguments)

    assert all(map(torch.equal, results(fenced), results(lambda tensor, _: tensor)))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (Quantized(torch.zeros(4, 16, dtype=torch.uint8), Encoding(MXFP4, 32)), "have 32 bytes"),
        (dense(torch.ones(32, 4).T), "expected contiguous rows"),
        (dense(torch.ones(2, 32), torch.ones(2, 32).half()), "one format or dtype"),
        (
            dense(encode(torch.ones(4, 32), MXFP4, 2)._replace(rows_per_scale=1)),
            r"\[4, 1\] of torch.uint8",
        ),
    ],
)
def test_parts_that_do_not_cover_their_matrix_are_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        linear_native.product(torch.ones(1, 32), matrix, is_backward=False)
