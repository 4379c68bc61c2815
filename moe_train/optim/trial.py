"""Tries an optimizer on a small matrix, to see that sharding and checkpoints cannot change it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.config.training import OptimConfig
from moe_train.errors import UserError, first_line, first_that_holds
from moe_train.optim.matrices import MatrixOptimizer
from moe_train.optim.optimizers import new_optimizer


def check_optimizer(optim: OptimConfig, device: torch.device) -> None:
    drawn = torch.randn(4, 4, 6, generator=torch.Generator().manual_seed(0)).to(device)
    weight, optimizer, before = _stepped(optim, drawn)
    parts = [_stepped(optim, part)[0] for part in drawn.flatten(1).tensor_split([7], 1)]
    state, other = optimizer.state[weight].values(), _stepped(optim, -drawn, lr=0.2)[1]
    faults = {
        "does not step each weight on its own, so sharding would change its steps; for one that "
        "needs whole matrices, subclass moe_train.MatrixOptimizer": (
            not torch.cat(parts).allclose(weight.flatten(), atol=1e-5)
        ),
        "has state that a checkpoint cannot hold; keep numbers, and tensors of a parameter's "
        "shape, in self.state[parameter]": (
            _settings(optimizer) != before or not all(_is_storable(v, weight) for v in state)
        ),
        "keeps numbers that differ between parameters, where a checkpoint has one for all": (
            _numbers(optimizer) != _numbers(other)
        ),
        "has no weight decay; set optim.weight_decay=0": (
            optim.weight_decay and "weight_decay" not in optimizer.defaults
        ),
    }
    if fault := first_that_holds(faults):
        raise UserError(f"optim.name={optim.name} {fault}")


def values_per_weight(optim: OptimConfig, in_matrices: float) -> float:
    """In the optimizer's state, for a model with that share of its weights in hidden matrices."""
    weight, optimizer, _ = _stepped(optim, torch.ones(2, 2, 2))
    kept = sum(isinstance(v, Tensor) and v.ndim > 0 for v in optimizer.state[weight].values())
    own = len(optimizer.state_keys) if isinstance(optimizer, MatrixOptimizer) else kept
    return kept + (own - kept) * in_matrices


def _stepped(
    optim: OptimConfig, drawn: Tensor, lr: float = 0.1
) -> tuple[Tensor, Optimizer, dict[str, Any]]:
    """From a weight and its gradients. Also gives the optimizer's settings before its steps."""
    weight = nn.Parameter(drawn[0].clone())
    try:
        group = {"params": [weight], "weight_decay": optim.weight_decay, "lr": lr}
        optimizer = new_optimizer(optim, [group], {})
        before = copy.deepcopy(_settings(optimizer))
        for gradient in drawn[1:]:
            weight.grad = gradient.clone()
            optimizer.step()
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise UserError(
            f"optim.name={optim.name} cannot step a weight of shape {list(weight.shape)}: "
            f"{first_line(error)}"
        ) from error
    return weight, optimizer, before


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}


def _numbers(optimizer: Optimizer) -> list[object]:
    values = (value for state in optimizer.state.values() for value in state.values())
    return [v for v in values if isinstance(v, int | float) or getattr(v, "shape", None) == ()]


def _is_storable(value: object, weight: Tensor) -> bool:
    if isinstance(value, Tensor):
        return value.shape in ((), weight.shape)
    return isinstance(value, int | float)
