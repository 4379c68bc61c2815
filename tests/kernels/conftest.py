"""These tests need only torch, Triton, transformers and pytest. With a GPU, they use it."""

import os
from importlib.util import find_spec

import pytest
import torch


def pytest_configure():
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
        if find_spec("triton"):
            _mend_old_interpreter()


def _mend_old_interpreter():
    """Triton 3.6's takes a loop's bound by `int(array)`, which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


@pytest.fixture(autouse=True)
def _several_threads():
    """The native kernels share their work out, and that must be tested whatever the setting."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)
