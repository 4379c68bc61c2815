"""Shares each layer's experts out over ranks. It wraps the experts and nothing else."""

from torch import nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_train.engines.distributed.exchange import Exchange
from moe_train.engines.distributed.recomputation import remembering
from moe_train.models.moe.routed_layer import moe_layers


def spread_experts(
    model: PreTrainedModel,
    group: ProcessGroup,
    replicas: ProcessGroup,
    kind: type[Exchange] = Exchange,
) -> None:
    """Leave an empty model with this rank's experts only."""
    for layer in moe_layers(model):
        stack = layer.stack
        local = layer.config.experts // group.size()
        for name, whole in stack.stacks().items():
            part = whole.new_empty(min(local, len(whole)), *whole.shape[1:])  # none, if it is lent
            stack.holder.register_parameter(name, nn.Parameter(part, whole.requires_grad))
        first = group.rank() * local
        stack.exchange = kind(layer.config.experts, group, replicas)
        stack.held = slice(first, first + local)
    if model.is_activation_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": remembering})
