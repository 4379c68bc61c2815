"""On a machine with a GPU, the kernels' tests run on it, in a process of their own."""

import subprocess
import sys

import pytest
import torch

from tests.support.real_gpus import environment_with_gpus
from tests.support.runs import REPOSITORY


def python_with_gpus(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment_with_gpus(),
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )


def has_gpu():
    question = "import torch; print(torch.cuda.is_available())"
    return bool(torch.version.cuda) and python_with_gpus("-c", question).stdout.strip() == "True"


@pytest.mark.timeout(3600)
def test_the_kernels_pass_their_tests_on_this_machines_gpu():
    if not has_gpu():
        pytest.skip("needs a GPU")
    tests = "tests/kernels", "--ignore=tests/kernels/test_compilation.py"
    done = python_with_gpus("-m", "pytest", *tests)
    assert done.returncode == 0, done.stdout
