"""Expert parallelism on DeepSpeed's process groups."""

from typing import Any

from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from moe_train.engines.distributed.exchange import Exchange
from moe_train.engines.distributed.expert_parallel import spread_experts
from moe_train.engines.zero import private
from moe_train.models.moe.routed_layer import moe_layers


class _LearningExchange(Exchange, MoE):
    """Below stage 3, DeepSpeed reduces experts over the right ranks only if it finds its `MoE`.

    It refuses one whose experts are all frozen. We use nothing else of that class.
    """

    @property
    def expert_group_name(self) -> str:
        return private.expert_group_name(self.ep_size)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """The groups exist already."""


def spread(model: PreTrainedModel, size: int, stage: int) -> None:
    learning = any(
        p.requires_grad for layer in moe_layers(model) for p in layer.stack.stacks().values()
    )
    kind = _LearningExchange if learning and stage < 3 else Exchange
    spread_experts(model, *private.expert_groups(size), kind)


def spread_parameters(model: nn.Module) -> dict[Any, Exchange]:
    stacks = (layer.stack for layer in moe_layers(model) if layer.stack.exchange)
    return {p: stack.exchange for stack in stacks for p in stack.stacks().values()}


def group_expert_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    """Mark the experts' parameters, and give them groups of their own, as stages 0 to 2 require."""
    for parameter, exchange in spread_parameters(model).items():
        if isinstance(exchange, _LearningExchange):
            parameter.allreduce = False
            parameter.group_name = exchange.expert_group_name
    named = [{**group, "name": str(n)} for n, group in enumerate(optimizer.param_groups)]
    split = split_params_into_different_moe_groups_for_optimizer(named)
    optimizer.param_groups = [group for group in split if group["params"]]
