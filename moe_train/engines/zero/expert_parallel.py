"""Expert parallelism on DeepSpeed's process groups. It wraps the experts and nothing else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.engines.zero import private
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.routing.balance import expert_counts


class Exchange(nn.Module):
    """Takes tokens to the ranks that hold their experts, and back. None is dropped."""

    def __init__(self, experts: int, size: int) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.ep_size = experts, size
        self.expert_group_name = f"ep_size_{size}"
        self.group, self.replicas = private.expert_groups(size)

    @torch.compiler.disable  # the sizes of the exchange change at every step
    def around(
        self,
        own_experts: Callable[..., Tensor],
        hidden: Tensor,
        indices: Tensor,
        weights: Tensor,
        *options: object,
    ) -> Tensor:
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
        outputs = own_experts(arrived, experts[:, None], scales, *options)
        (returned,) = _AllToAll.apply(self.group, from_ranks, to_ranks, outputs)

        by_slot = returned.new_zeros(tokens * slots, hidden.shape[1]).index_put((order,), returned)
        output: Tensor = by_slot.unflatten(0, (tokens, slots)).sum(1)
        return output


class _LearningExchange(Exchange, MoE):
    """DeepSpeed reduces experts over the right ranks only in a model that has one of its `MoE`.

    It refuses one whose experts are all frozen. We use nothing else of that class.
    """

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """The groups exist already."""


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
    layers = moe_layers(model)
    learning = any(p.requires_grad for layer in layers for p in layer.stack.parameters())
    for layer in layers:
        stack, local = layer.stack, layer.config.experts // size
        for name, whole in list(stack.named_parameters(recurse=False)):
            part = whole.new_empty(local, *whole.shape[1:])
            stack.register_parameter(name, nn.Parameter(part, whole.requires_grad))
        stack.exchange = (_LearningExchange if learning else Exchange)(layer.config.experts, size)
        first = stack.exchange.group.rank() * local
        vars(stack).update(
            forward=partial(stack.exchange.around, stack.forward),
            held=slice(first, first + local),
            num_experts=local,
        )


def spread_parameters(model: nn.Module) -> dict[nn.Parameter, Exchange]:
    return {
        parameter: exchange
        for module in model.modules()
        if isinstance(exchange := getattr(module, "exchange", None), Exchange)
        for parameter in module.parameters(recurse=False)
    }


def group_expert_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    """Mark the experts' parameters, and give them groups of their own, as DeepSpeed requires."""
    for parameter, exchange in spread_parameters(model).items():
        if isinstance(exchange, _LearningExchange):
            vars(parameter).update(allreduce=False, group_name=exchange.expert_group_name)
    named = [{**group, "name": str(n)} for n, group in enumerate(optimizer.param_groups)]
    split = split_params_into_different_moe_groups_for_optimizer(named)
    optimizer.param_groups = [group for group in split if group["params"]]
