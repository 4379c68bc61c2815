"""LoRA, on peft's layers. Import it only when LoRA is asked for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.config.training import LoraConfig
from moe_train.errors import UserError
from moe_train.models.builder import without_memory
from moe_train.models.components import HIDDEN, dissect
from moe_train.models.initial_weights import plain_name
from moe_train.models.moe.experts import Experts
from moe_train.records import NOTHING

_ADAPTER = "default"


class StackAdapter(ParamWrapper):
    """An adapter for each expert of a stacked weight.

    peft's own forward re-registers the weight, which ZeRO-3 does not survive, and knows nothing of
    a rank that holds only some of the experts.
    """

    stack: tuple[Experts]  # in a tuple, or it would become a child of this module

    def forward(self, *args: Any, adapted: Mapping[str, Tensor] = NOTHING, **kwargs: Any) -> Any:
        left, right, scaling = self.get_delta_factors(_ADAPTER)
        held = self.stack[0].held
        own = torch.baddbmm(self.get_param(), left[held], right[held], alpha=scaling)
        return self.base_layer(*args, adapted={**adapted, self.parameter_name: own}, **kwargs)

    def get_delta_weight(self, adapter_name: str) -> Tensor:
        left, right, scaling = self.get_delta_factors(adapter_name)
        delta: Tensor = scaling * left @ right
        return delta


def add_adapters(model: PreTrainedModel, lora: LoraConfig) -> None:
    """To an empty model."""
    sizes = {"r": lora.rank, "lora_alpha": lora.alpha}
    chosen = _chosen(model, lora.targets)
    with without_memory():
        for name, stack in chosen.items():
            path, _, weight = name.rpartition(".")
            module = model.get_submodule(path)
            transposed = isinstance(module, Conv1D)
            config = peft.LoraConfig(**sizes, fan_in_fan_out=transposed)
            if stack:
                wrapper = StackAdapter(module, _ADAPTER, weight, config, **sizes)
                wrapper.stack = (stack,)
            else:
                wrapper = Linear(
                    module, _ADAPTER, config, is_target_conv_1d_layer=transposed, **sizes
                )
            model.set_submodule(path, wrapper)


def _chosen(model: PreTrainedModel, targets: list[str] | None) -> dict[str, Experts | None]:
    """The weights' names, and for a stack the experts that it belongs to."""
    components, eligible = dissect(model).components, {}
    stacks = {m.holder: m for m in model.modules() if isinstance(m, Experts)}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_stack = parameter.ndim == 3 and owner in stacks
        is_matrix = parameter.ndim == 2 and isinstance(owner, nn.Linear | Conv1D)
        if components[name] in HIDDEN and (is_stack or is_matrix):
            eligible[name] = stacks.get(owner)

    def matches(name: str, target: str) -> bool:
        module = f".{name}".removesuffix(".weight")
        return target == components[name] or module.endswith(f".{target}")

    for target in targets or ():
        if not any(matches(name, target) for name in eligible):
            ends = (name.removesuffix(".weight").rpartition(".")[2] for name in eligible)
            choices = dict.fromkeys([*(components[name] for name in eligible), *ends])
            raise UserError(
                f"train.lora.targets has {target}, which matches no weight that LoRA can adapt; "
                f"choose from {', '.join(choices)}"
            )
    return {
        name: stack
        for name, stack in eligible.items()
        if not targets or any(matches(name, target) for target in targets)
    }


def deltas(
    model: PreTrainedModel, read: Callable[[str], Tensor]
) -> dict[str, Callable[[], Tensor]]:
    """What the adapters add to each weight, by its plain name. `read` supplies their tensors."""

    def delta(prefix: str, wrapper: LoraLayer) -> Tensor:
        for side in ("lora_A", "lora_B"):
            factor = read(f"{prefix}.{side}.{_ADAPTER}.weight").float()
            getattr(wrapper, side)[_ADAPTER].weight = nn.Parameter(factor, requires_grad=False)
        weight: Tensor = wrapper.get_delta_weight(_ADAPTER)
        return weight

    return {
        plain_name(f"{prefix}.{getattr(m, 'parameter_name', 'weight')}"): partial(delta, prefix, m)
        for prefix, m in model.named_modules()
        if isinstance(m, LoraLayer)
    }
