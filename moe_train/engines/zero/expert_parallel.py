"""Expert parallelism on DeepSpeed's process groups. It wraps the experts and nothing else."""

from typing import Any

from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.optim import Optimizer

from moe_train.engines.distributed.exchange import Exchange
from moe_train.engines.zero import private
from moe_train.models.moe.routed_layer import moe_layers


class _LearningExchange(Exchange, MoE):
    """DeepSpeed reduces experts over the right ranks only in a model that has one of its `MoE`.

    It refuses one whose experts are all frozen. We use nothing else of that class.
    """

    @property
    def expert_group_name(self) -> str:
        return f"ep_size_{self.ep_size}"

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """The groups exist already."""


def spread_experts(model: nn.Module, size: int) -> None:
    """Leave an empty model with this rank's experts only."""
    layers = moe_layers(model)
    learning = any(p.requires_grad for layer in layers for p in layer.stack.stacks().values())
    kind, groups = _LearningExchange if learning else Exchange, private.expert_groups(size)
    for layer in layers:
        stack, local = layer.stack, layer.config.experts // size
        for name, whole in stack.stacks().items():
            part = whole.new_empty(local, *whole.shape[1:])
            stack.holder.register_parameter(name, nn.Parameter(part, whole.requires_grad))
        first = groups[0].rank() * local
        stack.exchange = kind(layer.config.experts, *groups)
        stack.held = slice(first, first + local)


def spread_parameters(model: nn.Module) -> dict[Any, Exchange]:
    stacks = (layer.stack for layer in moe_layers(model) if layer.stack.exchange)
    return {p: stack.exchange for stack in stacks for p in stack.stacks().values()}


def group_expert_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    """Mark the experts' parameters, and give them groups of their own, as DeepSpeed requires."""
    for parameter, exchange in spread_parameters(model).items():
        if isinstance(exchange, _LearningExchange):
            parameter.allreduce, parameter.group_name = False, exchange.expert_group_name
    named = [{**group, "name": str(n)} for n, group in enumerate(optimizer.param_groups)]
    split = split_params_into_different_moe_groups_for_optimizer(named)
    optimizer.param_groups = [group for group in split if group["params"]]
