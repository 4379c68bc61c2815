"""A module and a torch optimizer: one process, or DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine, Master


class PlainEngine(Engine):
    def __init__(self, module: nn.Module, optimizer: Optimizer, in_buckets: bool = False) -> None:
        """Wrap a module, whose gradients stay views of DDP's buckets if it is `in_buckets`.

        If they were dropped after a step, they would accumulate beside the buckets, in as much
        memory again.
        """
        self._in_buckets = in_buckets
        device = next(module.parameters()).device
        if isinstance(module, DistributedDataParallel):
            super().__init__(module, module.module, optimizer, Ranks.of_process_group(device))
        else:
            super().__init__(module, module, optimizer, Ranks(device))

    def micro_step(self, number: int, of: int) -> AbstractContextManager[Any]:
        if number == 1:
            self.model.zero_grad(set_to_none=not self._in_buckets)
        if number < of and isinstance(self.wrapped, DistributedDataParallel):
            return self.wrapped.no_sync()
        return nullcontext()

    def step(self, apply: bool) -> bool:
        if not self._in_buckets:
            return super().step(apply)
        if apply:
            self.optimizer.step()
        return apply

    def masters(self) -> list[Master]:
        named = self.model.named_parameters()
        return [Master(name, tuple(p.shape), 0, p) for name, p in named if p.numel()]
