"""The processes of a run, and the few things that they say to each other."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from moe_train.config.layout import Layout
from moe_train.engines.distributed.watchdog import naming_lost_ranks
from moe_train.errors import TrainingError, UserError
from moe_train.patching import replaced

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device) -> Self:
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.full((), int(value), device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. If one rank meets an error that we can name, all raise it."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            outcome: T | Exception = work()
        except (UserError, TrainingError) as error:
            outcome = error
        dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on the first rank alone, and give all ranks its result."""
        results: list[Any] = self.on_each(work if self.is_first else lambda: None)
        first: T = results[0]
        return first


def local_device() -> torch.device:
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if on_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"local rank {index} has no GPU: start at most {torch.cuda.device_count()} ranks here"
        )
    return torch.device("cuda", index)


@contextmanager
def join_ranks(layout: Layout, timeout: float, store: dist.Store | None = None) -> Iterator[Ranks]:
    """Join the processes that a launcher started, waiting at most `timeout` seconds for them.

    They meet in `store`, or else at the address in the environment.
    """
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized() and layout == Layout(ranks=1):
        yield Ranks(device)
        return
    rank = int(os.environ.get("RANK", "0"))
    with naming_lost_ranks(rank), _timeout_for_new_groups(timeout):
        if not dist.is_initialized():
            _start_group(rank, layout.ranks, device, timeout, store)
        ranks = Ranks.of_process_group(device)
        if ranks.size != layout.ranks:
            raise UserError(
                f"the process group has {ranks.size} rank(s), but WORLD_SIZE is {layout.ranks}"
            )
        yield ranks
    # The group stays until exit, since DeepSpeed and Accelerate would reuse it in a second run.
    # After an error it is not ended at all: that could wait for ranks inside a collective.
    atexit.register(_end_group)


@contextmanager
def _timeout_for_new_groups(timeout: float) -> Iterator[None]:
    """Replace torch's default, 10 minutes under NCCL, which DeepSpeed and device meshes take."""
    with (
        replaced(distributed_c10d, "default_pg_timeout", patience(timeout)),
        replaced(distributed_c10d, "default_pg_nccl_timeout", patience(timeout)),
    ):
        yield


def patience(timeout: float) -> timedelta:
    """Return a collective's timeout. It is longer than the watchdog's, whose report says more."""
    return timedelta(seconds=timeout + 10)


def _end_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _start_group(
    rank: int, size: int, device: torch.device, timeout: float, store: dist.Store | None
) -> None:
    if size == 1 or os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.HashStore() if size == 1 else store
    gpu = device if device.type == "cuda" else None
    dist.init_process_group(backend, None, patience(timeout), size, rank, store, device_id=gpu)
