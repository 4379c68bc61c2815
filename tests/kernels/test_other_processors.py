"""The C++ kernels as processors other than this one would build them."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from moe_train_kernels import native

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
AVX512_BF16 = "-D__AVX512F__", "-D__AVX512BF16__"
AMX = *AVX512_BF16, "-D__AMX_BF16__", "-DAMX_GRANTED"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
@pytest.mark.parametrize("target", ["x86-64", "skylake-avx512", "cooperlake", "sapphirerapids"])
def test_they_compile(target, tmp_path):
    sources = Path(native.__file__).parent.glob("*.cpp")
    flags = "-std=c++17", "-fopenmp", f"-march={target}", "-DAMX_GRANTED", "-c"
    done = subprocess.run([*native.compiler(), *flags, *sources], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    "macros",
    [
        pytest.param(AVX512_BF16, id="avx512_bf16"),
        pytest.param(AMX, id="amx", marks=pytest.mark.every_slice),
    ],
)
def test_they_pass_their_tests_on_emulated_instructions(macros):
    compiler = shlex.join([*native.compiler(), f"-I{HERE / 'emulated'}", "-Wno-psabi", *macros])
    environment = os.environ | {"CXX": compiler}
    build = "from moe_train_kernels import native; native.library()"  # or the tests would skip it
    chosen = "not triton and not grouped and not selection and not bench"
    for arguments in ("-c", build), ("-m", "pytest", "-x", HERE, "-k", chosen):
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment | {"PYTHONPATH": str(Path(native.__file__).parents[2])},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
