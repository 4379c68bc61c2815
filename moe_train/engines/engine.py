"""What a step and a checkpoint need from any parallelism strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import GenerationMixin

from moe_train.engines.distributed.exchange import Exchange, Traffic
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.components import dissect, working_dtype
from moe_train.patching import replaced
from moe_train.records import Batch, Shard

T = TypeVar("T")


class Master(NamedTuple):
    """Where the optimizer keeps this rank's part of one parameter."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    start: int  # of the part, in the flattened parameter
    holder: Tensor  # the tensor that the optimizer steps, which may hold many parameters
    within: slice = slice(None)  # of this rank's part of the holder, flattened

    def shard_of(self, like_holder: Tensor) -> Shard:
        local = like_holder.detach()
        local = local.to_local() if isinstance(local, DTensor) else local
        return Shard(self.name, self.shape, self.start, local.view(-1)[self.within])


Held = TypeVar("Held", Shard, Master)


class Engine(ABC):
    def __init__(
        self, wrapped: nn.Module, model: nn.Module, optimizer: Optimizer, ranks: Ranks
    ) -> None:
        self.wrapped = wrapped
        self.optimizer = optimizer
        self.ranks = ranks
        self.model: Any = model
        self.anatomy = dissect(model)
        self.frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        self.sequence_group: ProcessGroup | None = None  # the ranks that share each sequence
        exchanges = [layer.stack.exchange for layer in self.anatomy.layers]
        self._exchanges: list[Exchange] = [exchange for exchange in exchanges if exchange]
        self._spread: dict[str, Exchange] = {
            name: exchanges[layer]
            for name, layer in self.anatomy.stacks.items()
            if exchanges[layer]
        }

    def own_part(self, batch: Batch) -> Batch:
        """Return this rank's part of each sequence of a batch that is on the device."""
        return batch.part_for(self.sequence_group) if self.sequence_group else batch

    def count_traffic(self) -> Traffic | None:
        """Under expert parallelism, return a tally of what this rank exchanges from now on."""
        traffic = Traffic()
        for exchange in self._exchanges:
            exchange.traffic = traffic
        return traffic if self._exchanges else None

    def forward(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        """Run `compute` as the model's forward, inside the hooks that gather sharded weights."""
        forward = self.model.forward

        def stand_in(batch: Batch) -> T:
            with replaced(self.model, "forward", forward):  # so that `compute` can call the model
                return compute(batch)

        with replaced(self.model, "forward", stand_in):
            result: T = self.wrapped(batch)
        return result

    def check_micro_batches(self, count: int) -> None:  # noqa: B027
        """Refuse a step with another number of micro-batches than the engine was set up for."""

    def micro_step(self, number: int, of: int) -> AbstractContextManager[Any]:
        """Surround the forward and backward of a micro-batch, counted from 1."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient. Over ranks and micro-batches, gradients sum."""
        (loss * self.ranks.size).backward()  # DDP and FSDP average over ranks

    def gradients(self) -> list[Shard]:
        """Return this rank's shards of the summed gradient, from the last backward to `step`."""
        return [m.shard_of(m.holder.grad) for m in self.masters() if m.holder.grad is not None]

    def step(self, apply: bool) -> bool:
        """Update the weights or not, clear the gradients, and say whether an update happened."""
        if apply:
            self.optimizer.step()
        for master in self.masters():
            master.holder.grad = None
        return apply

    @abstractmethod
    def masters(self) -> list[Master]: ...

    def publish_weights(self) -> None:  # noqa: B027
        """Make the model compute with values that were written into `weights()`."""

    def forget_direct_calls(self) -> None:  # noqa: B027
        """Drop what calls of the model outside `forward` have left, which could mislead a step."""

    def owns(self, name: str) -> bool:
        """Return True on exactly one of the ranks that hold the same shard of this parameter."""
        return self.ranks.is_first

    @property
    def shards_weights(self) -> bool:
        """Whether a forward pass gathers its weights from the other ranks."""
        return False

    @property
    def lockstep(self) -> Ranks | None:
        """The ranks, if a forward pass needs them all."""
        is_shared = self.ranks.size > 1 and (self.shards_weights or self._exchanges)
        return self.ranks if is_shared else None

    @property
    def is_accumulating(self) -> bool:
        """Whether it knows that more micro-batches are to come before its step."""
        return False

    @property
    def gradient_scale(self) -> float:
        """The factor that the engine's own fp16 loss scaling has put on `gradients()`."""
        return 1.0

    def restore_gradient_scale(self, scale: float) -> None:  # noqa: B027
        """Set the loss scale, if the engine does its own loss scaling."""

    @property
    def clip(self) -> float | None:
        """The clipping threshold in the engine's own settings."""
        return None

    @property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.model)

    def learning_rate(self, new: float | None) -> float:
        """Set it, if one is given, and return the one in force."""
        if new is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = new * group.get("lr_scale", 1)
        return float(self.optimizer.param_groups[0]["lr"]) if new is None else new

    def weights(self) -> list[Shard]:
        """Return this rank's shards of all parameters, frozen ones included.

        An offloaded one is in host memory, and is left out if it only lies scattered over files.
        """
        return [master.shard_of(master.holder) for master in self.masters()]

    def optimizer_state(self) -> tuple[dict[str, list[Shard]], dict[str, Tensor | float]]:
        """Return the state that has an entry for each weight, by key, and the counters."""
        shards: dict[str, list[Shard]] = {}
        counters = {}
        for master in self.masters():
            for key, value in self.optimizer.state.get(master.holder, {}).items():
                if isinstance(value, Tensor) and value.ndim:
                    shards.setdefault(key, []).append(master.shard_of(value))
                else:
                    counters[key] = value
        return shards, counters

    def reset_optimizer_state(
        self, keys: Mapping[str, list[str]], counters: Mapping[str, Tensor | float]
    ) -> None:
        """Create the state that a first step would, for a checkpoint to fill.

        `keys` has, by parameter name, the state that has an entry for each weight.
        """
        trained = (master for master in self.masters() if master.name not in self.frozen)
        keys_by_holder = {master.holder: keys.get(master.name, []) for master in trained}
        counts_on_device = any(map(self.optimizer.defaults.get, ("fused", "capturable")))
        for holder, holder_keys in keys_by_holder.items():
            self.optimizer.state.pop(holder, None)
            if not holder_keys and (keys or not counters):  # it has never been stepped
                continue
            state: dict[str, Any] = {key: torch.zeros_like(holder) for key in holder_keys}
            device = holder.device if counts_on_device else "cpu"
            for key, count in counters.items():
                state[key] = count.to(device, copy=True) if isinstance(count, Tensor) else count
            self.optimizer.state[holder] = state

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Surround a step that is not applied, and is to leave no trace."""
        with torch.compiler.set_stance("force_eager"):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            # Other shapes and modes would each be compiled anew, for a few passes.
            with (
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                self._generating_together(),
            ):
                yield
        finally:
            self.model.train()

    def _generating_together(self) -> AbstractContextManager[Any]:
        """Keep all ranks generating until the last is done, if its passes need the others."""
        if not (self.lockstep and isinstance(self.model, GenerationMixin)):
            return nullcontext()
        return replaced(self.model, "generate", partial(self.model.generate, synced_gpus=True))

    def in_whole(self, held: Held) -> Held:
        """Place this rank's experts among all the layer's."""
        exchange = self._spread.get(held.name)
        if exchange is None:
            return held
        before = exchange.group.rank() * math.prod(held.shape)
        shape = exchange.num_experts, *held.shape[1:]
        return held._replace(shape=shape, start=before + held.start)
