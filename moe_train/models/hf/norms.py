"""Gives a transformers model our fused RMS norm, in place of each that computes the same."""

import copy
import inspect

import torch
from torch import nn

from moe_train.models.held_weights import gathered_shape
from moe_train.models.hooks import is_customised
from moe_train.models.transformer.fused import FusedCentredRMSNorm, FusedRMSNorm


def fuse_norms(model: nn.Module) -> None:
    """Replace the norms, but for those with hooks. The new ones have the same parameters."""
    for path, module in list(model.named_modules()):
        if not is_customised(module) and (fused := _equivalent(module)) is not None:
            fused.weight = module.get_parameter("weight")
            model.set_submodule(path, fused)


@torch.no_grad()
def _equivalent(module: nn.Module) -> FusedRMSNorm | None:
    """Return a fused norm that computes what the module does, if one can.

    It is tried on numbers, since families share no class, and some add 1 to the weight or norm in
    groups.
    """
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", 0.0))
    if not epsilon or len(inspect.signature(module.forward).parameters) != 1:
        return None
    shapes = {name: gathered_shape(x) for name, x in module.state_dict(keep_vars=True).items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    (width,) = shapes["weight"]
    twin = copy.deepcopy(module)
    weight, inputs = torch.rand(2, width, generator=torch.Generator().manual_seed(0)) + 0.5
    twin.weight = nn.Parameter(weight)
    inputs = torch.stack([inputs, inputs * epsilon**0.5])[None]
    for kind in (FusedRMSNorm, FusedCentredRMSNorm):
        fused = kind(width, epsilon)
        fused.weight = twin.weight
        if torch.allclose(twin(inputs), fused(inputs), rtol=1e-5, atol=0):
            return fused
    return None
