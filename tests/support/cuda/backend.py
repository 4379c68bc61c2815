"""Builds and loads `backend.cpp`, and exposes its memory counters."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

if "torch" in sys.modules:  # it looks for CUDA's hooks once, as it loads
    raise RuntimeError("the simulated device must load before torch; use cuda.ranks.on_gpus")


class Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("used", "peak", "capacity"))


def _built():
    source, torch = Path(__file__).with_suffix(".cpp"), importlib.util.find_spec("torch")
    root, version = Path(torch.origin).parent, importlib.metadata.version("torch")
    digest = hashlib.sha256(f"{root}{version}{source.read_text()}".encode()).hexdigest()
    target = Path(tempfile.gettempdir(), f"moe-train-simulated-cuda-{digest[:16]}.so")
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            flags = f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"
            draft = target.with_suffix(".draft")
            command = "c++", "-std=c++20", "-shared", "-fPIC", source, "-o", draft, *flags
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            draft.rename(target)
    return target


_library = ctypes.CDLL(_built())
memory = Memory.in_dll(_library, "simulated_memory")


def resize_storage(storage, size):
    _library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
