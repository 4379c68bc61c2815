"""Finds the parts of transformers' own MoE blocks: by its experts interface and by their shapes."""

from inspect import isclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_train.config.routing import MoEConfig
from moe_train.errors import UserError
from moe_train.models.held_weights import gathered_shape
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.experts import is_adapter_tensor
from moe_train.routing.steering import Selection

TOP_K_KEYS = "num_experts_per_tok", "top_k_experts"  # in a config


def unwrapped(module: nn.Module) -> Any:
    """Return the module inside peft's adapters, or the module itself if it has none."""
    return unwrapped(inner) if (inner := getattr(module, "base_layer", None)) else module


def has_interface(module: nn.Module) -> bool:
    """Return whether a module is on transformers' experts interface."""
    return all(key in vars(module) for key in ("has_gate", "has_bias", "is_transposed"))


def declared_routers(model: nn.Module) -> tuple[type, ...]:
    """Return the classes whose output transformers records as `router_logits`."""
    classes = set()
    for module in model.modules():
        declared = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits")
        for recorder in declared if isinstance(declared, list) else [declared]:
            classes.add(getattr(recorder, "target_class", recorder))
    return tuple(filter(isclass, classes))


def find_gate(
    parent: nn.Module, experts: nn.Module, count: int, declared: tuple[type, ...]
) -> nn.Module:
    """Return the experts' router: the sibling whose only matrix has a row or column for each.

    Failing that, it is a sibling that is declared or named a router.
    """
    siblings = [child for child in parent.children() if unwrapped(child) is not experts]
    for sibling in siblings:
        matrices = _matrix_shapes(unwrapped(sibling))
        if len(matrices) == 1 and count in matrices[0]:
            return sibling
    for sibling in siblings:
        if isinstance(sibling, declared) or type(sibling).__name__.endswith("Router"):
            return sibling
    raise UserError(f"{type(parent).__name__} has experts, but no router that moe-train can read")


def _matrix_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Return the shapes of a module's matrices, without those of its adapters."""
    own = (weight for name, weight in module.named_parameters() if not is_adapter_tensor(name))
    return [shape for shape in map(gathered_shape, own) if sum(n > 1 for n in shape) > 1]


def logit_count(gate: nn.Module) -> int:
    """Return how many logits a router computes: one for each expert, and in some families more."""
    return _matrix_shapes(gate)[-1][0]


def expert_tables(gate: nn.Module) -> dict[str, Tensor]:
    """Return, by name, the tables [vocabulary, K] in which a router looks up a token's experts."""
    buffers = gate.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if not buffer.is_floating_point()}


def find_selection(gate: nn.Module, moe: MoEConfig) -> Selection:
    """Return how a router chooses. It may limit a token to the best groups of its experts."""
    groups = getattr(gate, "num_group", None)
    method = getattr(gate, "topk_method", None)  # as DeepSeek-V2 has
    if not groups or method == "greedy":
        return Selection(moe.experts, moe.top_k)
    top_groups = getattr(gate, "topk_group", groups)
    ranked_by = 1 if method == "group_limited_greedy" else 2
    return Selection(moe.experts, moe.top_k, groups, top_groups, ranked_by)


def find_top_k(parent: nn.Module, gate: nn.Module, config: Any) -> int:
    """Return how many experts a token takes, as the modules or else their config say."""
    top_k = getattr(gate, "top_k", None) or getattr(parent, "top_k", 0)
    top_k = top_k or first_size(config, *TOP_K_KEYS, otherwise=0)
    if not top_k:
        raise UserError(f"{type(parent).__name__} does not say how many experts a token takes")
    return int(top_k)


def find_bias(parent: nn.Module, gate: nn.Module, count: int) -> tuple[nn.Module, str] | None:
    """Return the module that has the selection bias, and its name there, if there is one.

    That is a number for each expert that takes no gradient. If it is a parameter, it becomes a
    buffer.
    """
    for module in (*gate.modules(), parent):
        buffers = module.named_buffers(recurse=False)
        parameters = module.named_parameters(recurse=False)
        # A plain `bias` is a linear map's, which a user has frozen.
        frozen = [(name, p) for name, p in parameters if not p.requires_grad and name != "bias"]
        for name, tensor in [*buffers, *frozen]:
            if "bias" in name and tensor.numel() == count:
                if isinstance(tensor, nn.Parameter):
                    delattr(module, name)
                    values = torch.zeros(tensor.shape) if tensor.is_meta else tensor.data
                    module.register_buffer(name, values)
                return module, name
    return None


def logits_in(output: Any, experts: int) -> Tensor | None:
    """Return the logits among a router's outputs. Further columns stand for no expert."""
    parts = output if isinstance(output, tuple) else (output,)
    floats = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
    fitting = [part for part in floats if part.shape[-1] == experts]
    fitting += [part for part in floats[:1] if part.shape[-1] > experts]
    return fitting[0] if fitting else None


class GateTrial(NamedTuple):
    """What a small router of the same class returns."""

    scores: Tensor  # its logits, in most families
    weights: Tensor
    indices: Tensor

    @classmethod
    def of(cls, gate: nn.Module, config: Any, hidden_size: int) -> "GateTrial | None":
        """Try a router. Return None if it is built or called otherwise, or returns other things."""
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            try:
                twin = type(unwrapped(gate))(config).float()
                for parameter in twin.parameters():
                    parameter.normal_(std=2 / hidden_size**0.5)
                scores, weights, indices, *_ = twin(torch.randn(16, hidden_size))
                torch.broadcast_shapes(weights.shape, scores.gather(1, indices).shape)
            except (TypeError, ValueError, RuntimeError):
                return None
        return cls(scores, weights, indices)

    @property
    def has_logits(self) -> bool:
        """Whether its scores are logits, and not probabilities."""
        return bool((self.scores < 0).any())

    @property
    def weighs_by_sigmoid(self) -> bool:
        ratios = self.weights / self.scores.sigmoid().gather(1, self.indices)
        # Normalising scales a token's weights together. A lone weight is compared between tokens.
        ratios = ratios if ratios.shape[1] > 1 else ratios.T
        return self.has_logits and bool((ratios / ratios[:, :1] - 1).abs().max() < 1e-3)


def projection_of(gate: nn.Module) -> nn.Module:
    """Return the linear map inside a router whose output is the logits."""
    if found := [module for module in gate.modules() if isinstance(module, nn.Linear)]:
        return found[-1]
    raise UserError(f"{type(gate).__name__} does not return its router logits")
