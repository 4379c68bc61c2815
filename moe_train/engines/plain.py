"""A module and a torch optimizer: one process, or DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine, Master
from moe_train.models.initial_weights import whole_shards
from moe_train.records import Shard


class PlainEngine(Engine):
    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        device = next(module.parameters()).device
        if isinstance(module, DistributedDataParallel):
            super().__init__(module, module.module, optimizer, Ranks.of_process_group(device))
        else:
            super().__init__(module, module, optimizer, Ranks(device))

    def micro_step(self, number: int, of: int) -> AbstractContextManager[Any]:
        if number == 1:
            self.model.zero_grad()
        if number < of and isinstance(self.wrapped, DistributedDataParallel):
            return self.wrapped.no_sync()
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # DDP averages over ranks

    def gradients(self) -> list[Shard]:
        named = self.model.named_parameters()
        return list(whole_shards((name, p.grad) for name, p in named if p.grad is not None))

    def step(self, apply: bool) -> bool:
        if apply:
            self.optimizer.step()
        self.model.zero_grad()
        return apply

    def masters(self) -> list[Master]:
        named = self.model.named_parameters()
        return [Master(name, tuple(p.shape), 0, p) for name, p in named]
