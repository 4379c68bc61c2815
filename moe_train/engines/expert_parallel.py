"""Expert parallelism on DeepSpeed's process groups. It wraps the experts and nothing else."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.engines import deepspeed_private as private
from moe_train.models.moe_layer import Experts, moe_layers
from moe_train.routing.balance import expert_counts
from moe_train_kernels import swiglu_experts


class ParallelExperts(Experts, MoE):
    """One rank's run of a layer's experts. Tokens travel to their experts, and none is dropped.

    DeepSpeed reduces a parameter over the right ranks only if it finds it inside an instance of
    its own `MoE`. We use nothing else of that class.
    """

    def __init__(self, whole: Experts, size: int) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.ep_size = len(whole.down_proj), size
        self.expert_group_name = f"ep_size_{size}"
        for name, parameter in whole.named_parameters():
            shape = self.num_experts // size, *parameter.shape[1:]
            self.register_parameter(name, nn.Parameter(parameter.new_empty(shape)))

    def set_deepspeed_parallelism(self, data_before_experts: bool = False) -> None:
        """DeepSpeed calls this as it starts."""
        self.group, self.replicas = private.expert_groups(self.ep_size, data_before_experts)

    @torch.compiler.disable  # the sizes of the exchange change at every step
    def forward(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        tokens, slots = indices.shape
        local = self.num_experts // self.ep_size
        sent = expert_counts(indices, self.num_experts).view(self.ep_size, local)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent.contiguous(), group=self.group)
        to_ranks, from_ranks = torch.stack([sent, received]).sum(2).tolist()

        # Sorted by expert, each rank's slots are together, and the empty ones come last.
        order = indices.flatten().argsort(stable=True)[: sum(to_ranks)]
        inputs = hidden.index_select(0, order // slots), weights.flatten()[order, None]
        arrived, scales = _AllToAll.apply(self.group, to_ranks, from_ranks, *inputs)
        experts = torch.arange(local, device=hidden.device).repeat(self.ep_size)
        experts = experts.repeat_interleave(received.flatten(), output_size=len(arrived))
        outputs = swiglu_experts(
            arrived,
            experts[:, None],
            scales,
            self.gate_up_proj,
            self.down_proj,
            backend=self.backend,
        )
        (returned,) = _AllToAll.apply(self.group, from_ranks, to_ranks, outputs)

        by_slot = returned.new_zeros(tokens * slots, hidden.shape[1]).index_put((order,), returned)
        output: Tensor = by_slot.unflatten(0, (tokens, slots)).sum(1)
        return output


class _AllToAll(torch.autograd.Function):
    """Sends runs of rows to each rank. Gradients go back the same way."""

    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, sent: list[int], received: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = group, received, sent
        results = tuple(tensor.new_empty(sum(received), tensor.shape[1]) for tensor in tensors)
        for result, tensor in zip(results, tensors, strict=True):
            dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_AllToAll.apply(*ctx.way_back, *grads)


def spread_experts(model: nn.Module, size: int) -> None:
    """Leave an empty model with this rank's experts only."""
    for layer in moe_layers(model):
        layer.experts = ParallelExperts(layer.experts, size)


def group_expert_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    """Mark the experts' parameters, and give them groups of their own, as DeepSpeed requires."""
    for module in model.modules():
        if isinstance(module, ParallelExperts):
            for parameter in module.parameters():
                vars(parameter).update(allreduce=False, group_name=module.expert_group_name)
    named = [{**group, "name": str(n)} for n, group in enumerate(optimizer.param_groups)]
    optimizer.param_groups = split_params_into_different_moe_groups_for_optimizer(named)
