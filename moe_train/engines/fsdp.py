"""FSDP2: each rank holds a run of every parameter's rows."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer
from transformers import PreTrainedModel

from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine, Master
from moe_train.models.builder import allocate
from moe_train.models.components import blocks_of


class FsdpEngine(Engine):
    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        _reshard(module)
        # Kept, since after a forward pass the module may show gathered copies instead.
        self._parameters = dict(module.named_parameters())
        for name, parameter in self._parameters.items():
            if not (
                isinstance(parameter, distributed.DTensor)
                and parameter.placements == (distributed.Shard(0),)
                and parameter.device_mesh.size() == dist.get_world_size()
            ):
                raise ValueError(f"{name} must be sharded by rows over all ranks, FSDP2's default")
        device = next(iter(self._parameters.values())).device
        super().__init__(module, module, optimizer, Ranks.of_process_group(device))

    def masters(self) -> list[Master]:
        masters = []
        for name, parameter in self._parameters.items():
            rows, *row_shape = shape = tuple(parameter.shape)
            first_row = min(rows, -(-rows // self.ranks.size) * self.ranks.rank)
            masters.append(Master(name, shape, first_row * math.prod(row_shape), parameter))
        return masters

    @property
    def dtype(self) -> torch.dtype:
        return max(self._parameters.values(), key=lambda p: p.requires_grad).dtype

    def publish_weights(self) -> None:
        _reshard(self.model)

    def owns(self, name: str) -> bool:
        return True


def shard_with_fsdp(model: PreTrainedModel, ranks: Ranks, gathered: torch.dtype | None) -> None:
    """Shard an empty model block by block, and only then give it memory.

    The shards and the gradients' sums stay in fp32, whatever dtype the weights are `gathered` in.
    """
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    allocate(model, ranks.device)


def _reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
