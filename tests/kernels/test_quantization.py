"""Our quantiser writes what bitsandbytes' own does on a CPU."""

from importlib.util import find_spec

import pytest
import torch

from moe_train_kernels.quantization import load_bitsandbytes, quantize

pytestmark = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


@pytest.fixture
def matrix():
    load_bitsandbytes()
    torch.manual_seed(0)
    return (torch.randn(256, 1024) * torch.logspace(-9, 6, 256)[:, None]).bfloat16().float()


def joined(codes, scales, rows):
    return torch.cat([part.reshape(rows, -1).view(codes.dtype) for part in (codes, scales)], 1)


def test_nf4_has_bitsandbytes_codes_and_scales(matrix):
    matrix[3, :64] = 0
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, 64, "nf4", torch.uint8)
    assert torch.equal(quantize(matrix, torch.uint8), joined(codes, scales, len(matrix)))


def test_int8_has_bitsandbytes_codes_and_scales(matrix):
    codes, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(matrix)
    assert torch.equal(quantize(matrix, torch.int8), joined(codes, scales, len(matrix)))
