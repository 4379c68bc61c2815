"""What the formats' bytes mean, against hand calculations and bitsandbytes."""

from importlib.util import find_spec

import pytest
import torch

from moe_train.extras import load_bitsandbytes
from moe_train_kernels.encoder import encode, quantize
from moe_train_kernels.formats import INT8, MXFP4, NF4, NVFP4, Encoded, Encoding, Format
from moe_train_kernels.matrices import Quantized

FORMATS = {
    "nf4": NF4,
    "int8": INT8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "int4": Format("int4", "bf16", 128, rounding="bf16"),
    "int4-zeros": Format("int4", "fp16", 32, has_zeros=True, rounding="fp16"),
    "fp8": Format("e4m3", "fp32", 128),
    "mxfp8": Format("e5m2", "e8m0", 32),
    "uint8": Format("uint8", "bf16", 48, has_zeros=True),
}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


def as_bytes(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("encoded", "weights"),
    [
        (
            Encoded(Format("e2m1", "e8m0", 2), as_bytes([0x71, 0xDA]), as_bytes([128, 126])),
            [[1.0, 12.0, -0.5, -1.5]],
        ),
        (
            Encoded(
                Format("int4", "bf16", 0, has_zeros=True),
                as_bytes([0xF0]),
                torch.tensor([[0.5]]).bfloat16(),
                zeros=torch.tensor([[-3]], dtype=torch.int8),
            ),
            [[-2.5, 5.0]],
        ),
        (
            Encoded(
                NVFP4,
                as_bytes([0x25]),
                as_bytes([0x40]).view(torch.float8_e4m3fn),
                global_scale=torch.tensor([[7.0]]),
            ),
            [[219 / 256, 146 / 512]],  # 6/7 and 2/7 in bf16
        ),
        (
            Encoded(
                Format("uint8", "fp32", 2),
                as_bytes([129, 127, 0], [130, 128, 255], [131, 128, 129]),
                torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
                rows_per_scale=2,
            ),
            [[1.0, -1.0, -256.0], [2.0, 0.0, 254.0], [9.0, 0.0, 4.0]],
        ),
    ],
    ids=["powers of two", "zero points", "a global scale", "blocks cut short"],
)
def test_bytes_decode_as_worked_out_by_hand(encoded, weights):
    held = Quantized(encoded.pack(), Encoding(encoded.format, len(weights[0])))
    assert encoded.decode(torch.float32).tolist() == weights
    assert encoded.decode(torch.float32, slice(-1, None)).tolist() == weights[-1:]
    assert held.decode(torch.float32).tolist() == weights


@every_format
@pytest.mark.parametrize("rows_per_scale", [1, 8])
def test_encoding_loses_no_more_than_its_bits_must(format, rows_per_scale):
    torch.manual_seed(0)
    matrix = torch.randn(2, 20, 192)
    matrix[1, 8:16] = 0
    weights = encode(matrix, format, rows_per_scale).decode(torch.float32)
    bound = 0.16 if format.per_byte == 2 else {"e4m3": 0.03, "e5m2": 0.06}.get(format.codes, 0.01)
    assert (weights - matrix).norm() < bound * matrix.norm()
    assert not weights[1, 8:16].any()


@every_format
def test_an_encoding_survives_its_way_through_numbers(format):
    encoding = Encoding(format, 192, is_flipped=True)
    assert Encoding.of(encoding.numbers()) == encoding


@pytest.fixture
def matrix():
    load_bitsandbytes()
    torch.manual_seed(0)
    return (torch.randn(256, 1024) * torch.logspace(-9, 6, 256)[:, None]).bfloat16().float()


def joined(codes, scales, rows):
    return torch.cat([part.reshape(rows, -1).view(codes.dtype) for part in (codes, scales)], 1)


@needs_bitsandbytes
def test_nf4_has_bitsandbytes_codes_scales_and_weights(matrix):
    matrix[3, :64] = 0
    theirs = torch.ops.bitsandbytes
    codes, scales = theirs.quantize_4bit(matrix, 64, "nf4", torch.uint8)
    weights = theirs.dequantize_4bit(codes, scales, 64, "nf4", matrix.shape, torch.float32)
    ours = quantize(matrix, NF4)
    assert torch.equal(ours.rows, joined(codes, scales, len(matrix)))
    assert torch.equal(ours.decode(torch.float32), weights.view_as(matrix))


@needs_bitsandbytes
def test_int8_has_bitsandbytes_codes_and_scales(matrix):
    codes, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(matrix)
    assert torch.equal(quantize(matrix, INT8).rows, joined(codes, scales, len(matrix)))
