"""The C++ kernels: compiled once for this machine's processor, cached, and called through ctypes.

They include no torch header, so they build in seconds and do not depend on torch's version.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from moe_train_kernels.availability import Unavailable
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)

PRODUCT_DTYPES = torch.float32, torch.bfloat16  # in which the kernels multiply matrices

Argument = Tensor | ctypes.Structure | int | float | None

_NO_MEMORY, _BAD_INDEX = 0, 2  # of `Status` in team.h
_FOLDER = Path(__file__).parent
_FLAGS = [
    "-O3",
    "-std=c++17",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fPIC",
    "-shared",
]


class Call:
    """A kernel with its arguments, which it keeps alive. Calling it runs it on the same memory.

    Tensors must be contiguous, and None is a null pointer.
    """

    def __init__(self, name: str, *arguments: Argument) -> None:
        self.name = name
        self.arguments = arguments
        self._kernel = getattr(library(), name)
        self._kernel.restype = ctypes.c_uint8
        self._converted = tuple(map(_to_c, (torch.get_num_threads(), *arguments)))

    def __call__(self) -> None:
        status = self._kernel(*self._converted)
        if status == _NO_MEMORY:
            raise MemoryError(f"no memory for the scratch space of {self.name}")
        if status == _BAD_INDEX:
            raise IndexError(f"{self.name} was given an index that is negative or out of range")


_observer: ContextVar[Callable[[Call], None] | None] = ContextVar("observer", default=None)


def call(name: str, *arguments: Argument) -> None:
    """Run a kernel on torch's threads."""
    bound = Call(name, *arguments)
    bound()
    if observer := _observer.get():
        observer(bound)


@contextmanager
def observed(observer: Callable[[Call], None]) -> Iterator[None]:
    """Hand each kernel call to `observer` once it has run, so that it can be replayed."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def _to_c(value: Argument) -> object:
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_float(value)
    return None if value is None else ctypes.c_int64(value)


def library() -> ctypes.CDLL:
    """Raises `Unavailable`, with the reason, if it cannot be built or loaded."""
    if isinstance(loaded := _load(), str):
        raise Unavailable(loaded)
    return loaded


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler_version() -> str:
    return _run([*compiler(), "--version"]).decode(errors="replace").partition("\n")[0]


@functools.cache
def _load() -> ctypes.CDLL | str:
    name = compiler()[0]
    target = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [*compiler(), *_FLAGS, target]
    if torch.cpu._init_amx():  # a process must ask Linux for Intel's tile registers
        command.append("-DAMX_GRANTED")
    sources = sorted(path for path in _FOLDER.iterdir() if path.suffix in (".cpp", ".h"))
    try:
        # The compiler's macros name its version and the processor's features, so nodes that
        # share a cache but not a processor each get their own build.
        macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
        content = [str(command).encode(), *sorted(macros.splitlines())]
        digest = hashlib.sha256(b"".join(content + [path.read_bytes() for path in sources]))
        built = cache_root() / "kernels" / f"{digest.hexdigest()[:24]}.so"
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                draft = Path(folder, built.name)
                _run([*command, *(str(s) for s in sources if s.suffix == ".cpp"), "-o", str(draft)])
                draft.replace(built)
        return ctypes.CDLL(str(built))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        first = next((line for line in lines if "error" in line), f"status {error.returncode}")
        return f"{name} failed: {first}"
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and error.filename == name
        return f"no C++ compiler {name}; install g++, or set CXX" if missing else str(error)


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout


def serves(*tensors: Tensor, dtypes: Container[torch.dtype] = (torch.float32,)) -> bool:
    """Whether the kernels can take these. A compiler that is tracing does better without them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in tensors)
    return plain and all(t.is_cpu and t.dtype in dtypes for t in tensors) and _is_built()


@functools.cache
def _is_built() -> bool:
    if isinstance(loaded := _load(), str):
        logger.warning("the C++ kernels are not available (%s); PyTorch's run instead", loaded)
    return not isinstance(loaded, str)
