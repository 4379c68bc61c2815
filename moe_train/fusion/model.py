"""Puts our ops into a transformers or peft model, for Trainer and TRL."""

import logging
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_train.errors import UserError
from moe_train.fusion.adapters import fuse_adapters
from moe_train.fusion.attention import fuse_attention
from moe_train.fusion.experts import fuse_experts, fuse_older_blocks
from moe_train.fusion.loss import fuse_loss
from moe_train.fusion.trl_head import fuse_trl_head
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.hf.wrappers import causal_lm_of
from moe_train.models.readout import body_of

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, loss: bool = True) -> Model:
    """Have a model compute the same on our ops, and return it. It is changed in place.

    Its parameters and their names stay as they are. peft's adapters may come before or after.
    A part that our ops cannot compute is left alone, with a warning that says why.

    Args:
        model: a transformers model, alone or inside peft's.
        loss: whether to compute the loss a chunk of tokens at a time. A call with `labels` in
            training mode then returns no `logits`.
    """
    inner = causal_lm_of(_transformers_model_in(model))
    body = body_of(inner)
    for hook in body._forward_pre_hooks.values():
        if isinstance(hook, _BeforePass):
            if hook.fuses_loss != loss:
                raise UserError(f"the model is already fused with loss={not loss}; load it again")
            return model
    reasons = {"experts": fuse_experts(inner), "attention": fuse_attention(inner)}
    fuse_norms(inner)
    if loss:
        reasons["loss"] = fuse_loss(inner)
    body.register_forward_pre_hook(_BeforePass(inner, loss))
    for part, reason in reasons.items():
        if reason:
            logger.warning("fuse leaves the model's own %s: %s", part, reason)
    return model


def _transformers_model_in(model: object) -> PreTrainedModel:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise UserError(
            f"fuse takes a loaded transformers or peft model, not this {type(model).__name__}"
        )
    return found


class _BeforePass:
    """A hook that fuses what peft and TRL have added since `fuse`, as a trainer may at any time."""

    def __init__(self, model: PreTrainedModel, fuses_loss: bool) -> None:
        self._model = model
        self.fuses_loss = fuses_loss
        self._has_run = False

    @torch.compiler.disable
    def __call__(self, *_: object) -> None:
        if self._has_run and not torch.is_grad_enabled():  # too slow for each generated token
            return
        self._has_run = True
        fuse_older_blocks(self._model)
        fuse_adapters(self._model)
        if self.fuses_loss:
            fuse_trl_head(self._model)
