"""The formats in which quantised models are published.

A new one is a `QuantMethod` in a module here, and a line in `QUANT_METHODS`. It only says where the
parts of each weight lie and which `Format` they have. Decoding is the kernels' work.
"""

from moe_train.loading.quantized.compressed import CompressedTensors
from moe_train.loading.quantized.fp8 import Fp8
from moe_train.loading.quantized.method import QuantMethod
from moe_train.loading.quantized.mxfp4 import Mxfp4

QUANT_METHODS: dict[str, type[QuantMethod]] = {
    "fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
}
