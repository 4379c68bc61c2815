"""One copy of some weights, in the held form, for all the ranks of a machine.

It is a file without a name, in memory or on the disk, so that even a killed run leaves nothing.
"""

import logging
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from rich import filesize
from torch import Tensor

from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.mapped_files import MappedFile
from moe_train.offload.host_weights import Arena
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)

# Yields a tensor's rows in order, a bounded piece at a time.
ReadPieces = Callable[[str], Iterator[Tensor]]

_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


def host_copies(
    arena: Arena, read_pieces: ReadPieces, ranks: Ranks, content: Hashable, in_memory: bool
) -> dict[str, Tensor]:
    """Return the arena's tensors: page-locked if `in_memory`, and else mapped from the disk.

    Every rank calls it. Those of one machine that give the same `content` share the copy, and each
    writes a part of it.
    """
    keys = ranks.on_each(lambda: (_machine(ranks), content))
    sharing = [rank for rank, key in enumerate(keys) if key == keys[ranks.rank]]
    own_names = list(arena.forms)[sharing.index(ranks.rank) :: len(sharing)]

    logger.info(
        "copying %s of frozen weights to %s", filesize.decimal(arena.size), _place(in_memory)
    )

    with ExitStack() as opened:

        def create() -> Path | None:
            if ranks.rank != sharing[0]:
                return None
            with _explaining(arena, in_memory):
                file = opened.enter_context(_nameless_file(in_memory))
                file.truncate(arena.size)
            folder = f"/proc/{os.getpid()}/fd" if sys.platform == "linux" else "/dev/fd"
            return Path(folder, str(file.fileno()))

        path = ranks.on_each(create)[sharing[0]]
        assert path is not None
        file = opened.enter_context(path.open("r+b"))

        def write() -> None:
            for name in own_names:
                file.seek(arena.starts[name])
                for piece in read_pieces(name):
                    with _explaining(arena, in_memory):
                        file.write(piece.view(-1).view(torch.uint8).numpy().data)
                        file.flush()

        ranks.on_each(write)
        if in_memory:
            return arena.views_of(_page_locked(file, arena.size))
        return arena.views_of(MappedFile(file).view(0, arena.size, torch.uint8))


def _machine(ranks: Ranks) -> Hashable:
    """Return what is the same for processes that can open each other's descriptors."""
    if sys.platform != "linux" or ranks.size == 1:
        return ranks.rank
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, Path("/proc/self/ns/pid").stat().st_ino, os.getuid()


def _place(in_memory: bool) -> str:
    return "host memory" if in_memory else f"a temporary file in {cache_root()}"


def _nameless_file(in_memory: bool) -> BinaryIO:
    if in_memory:  # not in /dev/shm, to which a container often allows only 64 MB
        return os.fdopen(os.memfd_create("moe-train-offload"), "r+b")
    cache_root().mkdir(parents=True, exist_ok=True)  # /tmp may be in memory
    return tempfile.TemporaryFile(dir=cache_root())


@contextmanager
def _explaining(arena: Arena, in_memory: bool) -> Iterator[None]:
    """Turn a failure to write the copy into an error that names the fix."""
    try:
        yield
    except OSError as error:
        fix = "model.offload=disk" if in_memory else "MOE_TRAIN_CACHE to a folder with room"
        raise UserError(
            f"cannot keep {filesize.decimal(arena.size)} of frozen weights in {_place(in_memory)}: "
            f"{error.strerror}; set {fix}"
        ) from error


def _page_locked(file: BinaryIO, size: int) -> Tensor:
    """Map a file in memory, and lock its pages so that a GPU copies from them on its own."""
    mapping = mmap.mmap(file.fileno(), size)
    array = np.frombuffer(mapping, np.uint8)
    address = array.ctypes.data
    if status := int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_ALL_GPUS)):
        raise UserError(
            f"CUDA cannot page-lock {filesize.decimal(size)} of host memory for the experts (error "
            f"{status}); set model.offload=disk"
        )
    weakref.finalize(array, _unlock, mapping, address).atexit = False
    return torch.from_numpy(array)


def _unlock(_: mmap.mmap, address: int) -> None:
    """Unlock a mapping, which being an argument is still there."""
    torch.cuda.synchronize()  # a copy may be reading it
    torch.cuda.cudart().cudaHostUnregister(address)
