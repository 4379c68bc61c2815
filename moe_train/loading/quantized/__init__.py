"""The formats in which quantised models are published.

A new one is a module here and a line in `QUANT_METHODS`. Its function takes the stored tensors and
the model's `quantization_config`, and returns a `Packed` for each quantised weight, by the key that
it would have unquantised. It raises a ValueError for files that do not fit the format.
"""

from moe_train.loading.quantized.compressed import find_compressed
from moe_train.loading.quantized.fp8 import find_fp8
from moe_train.loading.quantized.mxfp4 import find_mxfp4

QUANT_METHODS = {
    "fp8": find_fp8,
    "mxfp8": find_fp8,
    "mxfp4": find_mxfp4,
    "compressed-tensors": find_compressed,
}
