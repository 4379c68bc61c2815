"""Expert parallelism's traffic."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_train.routing.balance import expert_counts


class Exchange(nn.Module):
    """Takes tokens to the ranks that hold their experts, and back. None is dropped."""

    def __init__(self, experts: int, group: dist.ProcessGroup, replicas: dist.ProcessGroup) -> None:
        """`group` shares out the experts, and `replicas` are the ranks that hold this one's."""
        nn.Module.__init__(self)
        self.num_experts, self.group, self.replicas = experts, group, replicas
        self.ep_size = group.size()

    @torch.compiler.disable  # the sizes of the exchange change at every step
    def around(
        self, own_experts: Callable[..., Tensor], hidden: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        tokens, slots = indices.shape
        local = self.num_experts // self.ep_size
        sent = expert_counts(indices.flatten(), self.num_experts).view(self.ep_size, local)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent.contiguous(), group=self.group)
        to_ranks, from_ranks = torch.stack([sent, received]).sum(2).tolist()

        # Sorted by expert, each rank's slots are together, and the empty ones come last.
        order = indices.flatten().argsort(stable=True)[: sum(to_ranks)]
        inputs = hidden.index_select(0, order // slots), weights.flatten()[order, None]
        arrived, scales = _AllToAll.apply(self.group, to_ranks, from_ranks, *inputs)
        experts = torch.arange(local, device=hidden.device).repeat(self.ep_size)
        experts = experts.repeat_interleave(received.flatten(), output_size=len(arrived))
        outputs = own_experts(arrived, experts[:, None], scales)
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
