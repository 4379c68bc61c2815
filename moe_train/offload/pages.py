"""Reads the pages of mapped weights ahead of their use, and lets them go afterwards.

A page that is let go stays in the kernel's cache while there is room, and is read again by whatever
touches it. So nothing here can change a result.
"""

import errno
import mmap
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import torch
from torch import Tensor, nn

from moe_train.mapped_files import FileRange, file_ranges
from moe_train.offload.host_weights import HostWeight, ranges_of

_READERS = 4  # threads. They wait for the disk, and keep its queue full
_MADV_POPULATE_READ = 22  # from Linux 5.14 on
_SURELY_READ_AHEAD = 2**17  # bytes. Linux may ignore the rest of a longer MADV_WILLNEED


def start_readers() -> Executor:
    """Return threads for `Pages`, which end when nothing refers to them any more."""
    return ThreadPoolExecutor(_READERS, thread_name_prefix="moe-train-reader")


def let_go(tensor: Tensor) -> None:
    """Take a view of a mapped file out of resident memory. Any other tensor is left alone."""
    for pages in file_ranges([tensor]):
        pages.advise(mmap.MADV_DONTNEED)


class Pages:
    """The pages of weights that are used together, such as a block's."""

    def __init__(
        self, readers: Executor, dense: Sequence[HostWeight] = (), stacks: Sequence[HostWeight] = ()
    ) -> None:
        """Find the pages of matrices, and of stacks of experts."""
        self.experts = max((stack.form.shape[0] for stack in stacks), default=0)
        self._readers = readers
        self._dense = ranges_of(dense)
        self._by_expert = [
            ranges_of((stack for stack in stacks if expert < stack.form.shape[0]), expert)
            for expert in range(self.experts)
        ]
        self._all = ranges_of([*dense, *stacks])
        self._reads: list[Future[None]] = []
        self._fetched_experts: set[int] = set()
        self._is_in_use = False

    def fetch(self, experts: Iterable[int] = ()) -> None:
        """Begin to read the matrices and those experts, unless that has begun already."""
        if not self._is_in_use:
            self._is_in_use = True
            self._reads += [self._readers.submit(_read, [pages]) for pages in self._dense]
        for expert in experts:
            if expert < self.experts and expert not in self._fetched_experts:
                self._fetched_experts.add(expert)
                self._reads.append(self._readers.submit(_read, self._by_expert[expert]))

    def release(self) -> None:
        """Stop reading, and take all the pages out of resident memory."""
        if not self._is_in_use:
            return
        begun = [read for read in self._reads if not read.cancel()]
        self._reads = []
        self._fetched_experts.clear()
        self._is_in_use = False
        for read in begun:
            read.result()
        for pages in self._all:
            pages.advise(mmap.MADV_DONTNEED)


def release_around(lookup: nn.Module, table: HostWeight, outside_blocks: Pages) -> None:
    """Keep an embedding resident only during a lookup, and never beside the output matrix.

    A pass needs few of its rows, but the kernel may map 2 MB around each.
    """
    ranges = ranges_of([table])

    @torch.compiler.disable
    def release_output(*_: object) -> None:
        outside_blocks.release()

    @torch.compiler.disable
    def release_table(*_: object) -> None:
        for pages in ranges:
            pages.advise(mmap.MADV_DONTNEED)

    lookup.register_forward_pre_hook(release_output)
    lookup.register_forward_hook(release_table)


def _read(ranges: Sequence[FileRange]) -> None:
    """Read pages and map them, so that the thread that computes meets no page fault."""
    for pages in ranges:
        try:
            pages.advise(_MADV_POPULATE_READ)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _read_ahead(pages)


def _read_ahead(pages: FileRange) -> None:
    """Have a kernel that cannot map pages in advance at least read them."""
    for start in range(0, pages.size, _SURELY_READ_AHEAD):
        size = min(_SURELY_READ_AHEAD, pages.size - start)
        pages._replace(offset=pages.offset + start, size=size).advise(mmap.MADV_WILLNEED)
