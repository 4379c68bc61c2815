"""FSDP2: each rank holds a run of every parameter's rows."""

import math
from collections import defaultdict
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer
from transformers import PreTrainedModel

from moe_train.engines.distributed.expert_parallel import spread_experts
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine, Master
from moe_train.errors import UserError
from moe_train.models.builder import allocate
from moe_train.models.components import all_blocks
from moe_train.models.moe.routed_layer import moe_layers


class FsdpEngine(Engine):
    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        _reshard(module)
        # Kept, since after a forward pass the module may show gathered copies instead.
        self._parameters = dict(module.named_parameters())
        device = next(iter(self._parameters.values())).device
        super().__init__(module, module, optimizer, Ranks.of_process_group(device))
        for name, parameter in self._parameters.items():
            if not (
                isinstance(parameter, distributed.DTensor)
                and parameter.placements == (distributed.Shard(0),)
                and parameter.device_mesh.size() == self._holders(name)[1]
            ):
                raise ValueError(f"{name} must be sharded by rows over all ranks, FSDP2's default")

    def masters(self) -> list[Master]:
        masters = []
        for name, parameter in self._parameters.items():
            rows, *row_shape = shape = tuple(parameter.shape)
            rank, size = self._holders(name)
            start = min(rows, -(-rows // size) * rank) * math.prod(row_shape)
            masters.append(self.in_whole(Master(name, shape, start, parameter)))
        return masters

    def _holders(self, name: str) -> tuple[int, int]:
        """Return this rank's number among those that share the parameter, and their count."""
        if experts := self._spread.get(name):
            return experts.replicas.rank(), experts.replicas.size()
        return self.ranks.rank, self.ranks.size

    @property
    def dtype(self) -> torch.dtype:
        return max(self._parameters.values(), key=lambda p: p.requires_grad).dtype

    @property
    def shards_weights(self) -> bool:
        return True

    def publish_weights(self) -> None:
        _reshard(self.model)

    def owns(self, name: str) -> bool:
        return True


def shard_with_fsdp(
    model: PreTrainedModel, ranks: Ranks, gathered: torch.dtype | None, expert_ranks: int
) -> None:
    """Shard an empty model block by block, and only then give it memory.

    The shards and the gradients' sums stay in fp32, whatever dtype the weights are `gathered` in.
    """
    _check_integer_weights(model)
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    if expert_ranks > 1:
        for layer in moe_layers(model):
            if selected := layer.stack.selected_experts:  # all ranks have the same ones
                fully_shard(selected, mesh=mesh, mp_policy=policy)
        _shard_experts(model, ranks, expert_ranks, policy)
    for block in all_blocks(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    allocate(model, ranks.device)


def _check_integer_weights(model: nn.Module) -> None:
    """Refuse quantised weights to an older FSDP2, which would ask for their gradients."""
    is_quantized = not all(weight.is_floating_point() for weight in model.parameters())
    if is_quantized and Version(torch.__version__).release < (2, 12):
        raise UserError(
            f"FSDP2 in torch {torch.__version__} cannot shard quantised weights, whether published "
            "or from model.quantize; upgrade torch to 2.12 or later, or use --deepspeed zero3"
        )


def _shard_experts(
    model: PreTrainedModel, ranks: Ranks, size: int, policy: MixedPrecisionPolicy
) -> None:
    """Spread the experts over ranks, and shard each rank's over their replicas."""
    shape = ranks.size // size, size
    grid = init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicas", "experts"))
    spread_experts(model, grid.get_group("experts"), grid.get_group("replicas"))
    for layer in moe_layers(model):
        holder = fully_shard(layer.stack.holder, mesh=grid["replicas"], mp_policy=policy)
        holder.set_gradient_divide_factor(ranks.size)  # a gradient has all ranks' tokens in it
        # gloo cannot scale as it sums. With one replica, this setting would divide twice.
        holder.set_force_sum_reduction_for_comms(shape[0] > 1)


def group_by_mesh(optimizer: Optimizer) -> Optimizer:
    """Split the optimizer's groups, since a fused update takes the tensors of one mesh."""
    groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        by_mesh = defaultdict(list)
        for parameter in group["params"]:
            by_mesh[parameter.device_mesh].append(parameter)
        groups += [group | {"params": params} for params in by_mesh.values()]
    optimizer.param_groups = groups
    return optimizer


def _reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
