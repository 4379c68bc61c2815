"""Encoding, against the quantisers of transformers and compressed-tensors and a naive search."""

from types import SimpleNamespace

import pytest
import torch

from moe_train_kernels import encoder
from moe_train_kernels.encoder import encode, encode_again, recode
from moe_train_kernels.formats import MXFP4, NVFP4, Encoded, Format

FP8 = Format("e4m3", "fp32", 32)
INT4 = Format("int4", "fp32", 32)
INT4_ZEROS = Format("int4", "fp32", 32, has_zeros=True)


@pytest.fixture
def matrix():
    return torch.randn(48, 96, generator=torch.Generator().manual_seed(0)) / 50


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_has_the_codes_and_scales_that_transformers_gives(scale_fmt, matrix):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = SimpleNamespace(weight_block_size=(16, 32), scale_fmt=scale_fmt)
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(
        {"a.weight": matrix}
    )
    ours = encode(matrix, FP8, 16, in_powers_of_two=scale_fmt == "ue8m0")
    assert ours.codes.equal(theirs["a.weight"].view(torch.uint8))
    torch.testing.assert_close(ours.scales, theirs["a.weight_scale_inv"].float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("scheme", "format", "has_the_same_rule"),
    [
        ("W4A16_ASYM", INT4_ZEROS, True),
        ("NVFP4A16", NVFP4, True),
        ("W4A16", INT4, False),  # the library clips a block's largest weight a little in these
        ("MXFP4A16", MXFP4, False),
    ],
)
def test_4_bits_are_rounded_as_compressed_tensors_does(scheme, format, has_the_same_rule, matrix):
    library = pytest.importorskip("compressed_tensors.quantization")
    arguments = library.preset_name_to_scheme(scheme, ["Linear"]).weights
    arguments = arguments.model_copy(update={"group_size": format.group})
    extremes = matrix.unflatten(1, (-1, format.group)).aminmax(dim=-1)
    overall = library.utils.generate_gparam(*matrix.aminmax()) if format.has_global_scale else None
    scales, zeros = library.utils.calculate_qparams(*extremes, arguments, overall)
    theirs = library.fake_quantize(matrix, scales, zeros, arguments, global_scale=overall)

    ours = encode(matrix, format)
    if not has_the_same_rule:
        assert (ours.decode(torch.float32) - matrix).norm() < 1.1 * (theirs - matrix).norm()
        stored = (scales.log2() + 127).byte() if format is MXFP4 else scales
        ours = recode(matrix, ours._replace(scales=stored))
    theirs = theirs.bfloat16().float() if format.rounding == "bf16" else theirs
    errors = [(each - matrix).abs() for each in (ours.decode(torch.float32), theirs)]
    torch.testing.assert_close(*errors, rtol=0, atol=1e-7)  # a tie may go either way


def test_a_tie_between_4_bit_codes_goes_to_the_even_one():
    halfway = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -2.5]])
    like = Encoded(Format("e2m1", "fp32", 0), torch.empty(0), torch.ones(1, 1))
    assert recode(halfway, like).decode(torch.float32).tolist() == [[0, 1, 1, 2, 2, 4, 4, -2]]


CASES = pytest.mark.parametrize(
    ("format", "rows_per_scale"),
    [(Format("e4m3", "fp32", 40), 20), (INT4, 1), (INT4_ZEROS, 1), (MXFP4, 1), (NVFP4, 1)],
    ids=["fp8 cut short", "int4", "int4 with zeros", "mxfp4", "nvfp4"],
)


@CASES
@pytest.mark.parametrize("size", [1e-4, 3e-3, 5e-2])
def test_each_block_is_encoded_again_in_the_nearest_way(
    format, rows_per_scale, size, matrix, monkeypatch
):
    monkeypatch.setattr(encoder, "_AT_ONCE", 1000)
    old = encode(torch.stack([matrix, -2 * matrix]), format, rows_per_scale)
    before = old.decode(torch.float32)
    trained = before + size * torch.randn(before.shape, generator=torch.Generator().manual_seed(1))
    new = encode_again(trained, old)
    assert old.decode(torch.float32).equal(before)
    assert new.global_scale is old.global_scale

    ways = old, recode(trained, old), encode(trained, format, rows_per_scale, old.global_scale)
    errors = torch.stack([each.decode(torch.float32) - trained for each in (new, *ways)]).square()
    for band in errors.split(rows_per_scale, -2):
        for block in band.split(format.group, -1):
            chosen, *others = block.sum((-2, -1))
            torch.testing.assert_close(chosen, torch.stack(others).amin(0), rtol=1e-4, atol=0)


@CASES
def test_weights_that_have_not_moved_keep_their_bytes(format, rows_per_scale, matrix):
    old = encode(matrix, format, rows_per_scale)
    assert encode_again(old.decode(torch.float32) + 0.0, old).pack().equal(old.pack())


def test_scales_stay_powers_of_two_or_stay_as_they_are_where_they_must(matrix):
    old = encode(matrix, FP8, 16, in_powers_of_two=True)
    assert encode_again(4 * matrix, old).scales.equal(4 * old.scales)
    assert encode_again(4 * matrix, old, may_rescale=False).scales.equal(old.scales)
