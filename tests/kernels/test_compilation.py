"""Every launch that the tuner may make, compiled for real GPUs by Triton's own compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moe_train_kernels
from moe_train_kernels.formats import Encoding
from tests.kernels.test_formats import FORMATS

# Capability, and the shared memory that a block may use, from CUDA's programming guide.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
KERNELS = {
    *("gate_up_forward", "down_backward", "rows_product", "weight_product"),
    *("sum_by_token", "cross_entropy", "sort_few", "gate_up_of_few", "down_of_few"),
}
SAMPLE = 86, "bfloat16", "aligned"
CASES = [
    (capability, dtype, widths)
    for capability in SHARED_BYTES
    for dtype in ("bfloat16", "float16", "float32", "tf32")
    for widths in ("aligned", "odd")
]
VARIANTS = {
    "gpt_oss": {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
    | dict.fromkeys(["interleaved", "transposed", "biased"], True),
    "capped": {"gate_cap": 4.0, "up_cap": 25.0},
    "gelu": {"activation": "gelu", "limit": 7.0, "clamps_after": True},
    "gelu_tanh": {"activation": "gelu_tanh", "transposed": True, "biased": True},
    "relu2": {"activation": "relu2", "gated": False},
}
VARIED = [(capability, "bfloat16", "aligned") for capability in SHARED_BYTES]
VARIED += (80, "tf32", "aligned"), (80, "float16", "odd")
DECODING_KERNELS = {
    *("gate_up_forward", "down_backward", "rows_product", "decode_rows"),
    *("dense_of_few", "gate_up_of_few", "down_of_few"),
}
DECODING = [(sm, "bfloat16", "aligned", "swiglu", name) for sm in (80, 90) for name in FORMATS]
DECODING += [(*case, "gpt_oss", name) for case in VARIED for name in ("mxfp4", "nf4")]
DECODING += [(90, "float32", "aligned", "swiglu", "fp8"), (86, "float16", "aligned", "gelu", "fp8")]


def compiled_kernels(capability, dtype, widths, variant, *encoding):
    """Return the names of the kernels that were launched, having checked every launch."""
    fields = json.dumps(VARIANTS.get(variant, {}))
    arguments = map(str, (capability, SHARED_BYTES[capability], dtype, widths, fields, *encoding))
    folder = str(Path(moe_train_kernels.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_launches.py"), *arguments],
        env={**os.environ, "PYTHONPATH": folder, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    launches = list(map(json.loads, done.stdout.splitlines()))
    assert not [x for x in launches if x["spilled"] or x["shared"] > SHARED_BYTES[capability]]
    products = [launch for launch in launches if "BK" in launch["options"]]
    assert {launch["tensor_cores"] for launch in products} == {dtype != "float32"}
    return {launch["kernel"] for launch in launches}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("capability", "dtype", "widths", "variant"),
    [pytest.param(*c, "swiglu", marks=[] if c == SAMPLE else pytest.mark.matrix) for c in CASES]
    + [pytest.param(*c, name, marks=pytest.mark.matrix) for c in VARIED for name in VARIANTS],
)
def test_each_fits_shared_memory_and_spills_no_register(capability, dtype, widths, variant):
    kernels = compiled_kernels(capability, dtype, widths, variant)
    dense = set() if variant in VARIANTS else {"norm_forward", "norm_backward", "dense_of_few"}
    assert kernels == KERNELS | dense


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("capability", "dtype", "widths", "variant", "format"), DECODING)
def test_so_does_each_that_decodes_a_format(capability, dtype, widths, variant, format):
    is_flipped = variant == "gpt_oss" and format == "mxfp4"
    encoding = json.dumps(Encoding(FORMATS[format], 0, is_flipped).numbers())
    assert compiled_kernels(capability, dtype, widths, variant, encoding) == DECODING_KERNELS
