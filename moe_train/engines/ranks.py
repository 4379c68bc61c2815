"""The processes of a run, and the few things that they say to each other."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moe_train.errors import TrainingError, UserError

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
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank meets an error that we can name, all raise it."""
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
def join_ranks(need_group: bool) -> Iterator[Ranks]:
    """Join the processes that a launcher started. `need_group` makes a group even of one."""
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if dist.is_initialized():  # by the caller, who will also end it
        yield Ranks.of_process_group(device)
        return
    if size == 1 and not need_group:
        yield Ranks(device)
        return
    if size == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname()[0] == "Linux" else "lo0")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend)
    yield Ranks.of_process_group(device)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()
