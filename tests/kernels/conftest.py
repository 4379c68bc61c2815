"""These tests need only torch, Triton, transformers and pytest. With a GPU, they use it."""

import os

import pytest
import torch


def pytest_configure():
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


@pytest.fixture(autouse=True)
def _several_threads():
    """The native kernels share their work out, and that must be tested whatever the setting."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)
