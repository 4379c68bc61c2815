"""Gives the model the attention kernel that suits it and passes its self-check."""

import logging

import torch
from transformers import PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import (
    FLASH,
    KERNELS,
    NATIVE,
    attention_in_use,
    head_size,
    misfit,
    suits_native_sinks,
    use_attention,
    uses_transformers_flash,
)
from moe_train.models.isolation import why_unsplit
from moe_train.models.shared_prefixes import rule_out_sharing
from moe_train.records import DTYPES
from moe_train_kernels import native
from moe_train_kernels.varlen import check_attention, why_unsuited

logger = logging.getLogger(__name__)


def choose_attention(model: PreTrainedModel, config: Config, device: torch.device) -> None:
    """Set the model's attention kernel, and refuse a named one that cannot run."""
    wanted = config.model.attention
    is_cpu = device.type == "cpu"
    if wanted not in ("auto", "sdpa", "eager"):
        _use_named_kernel(model, config, device)
    elif wanted == "auto" and (not misfit(model) or (is_cpu and suits_native_sinks(model))):
        _use_fastest_kernel(model, config, device)
    if config.train.compile:  # each batch would have its own sizes, and so its own graph
        rule_out_sharing(model, "train.compile")
    if config.train.sequence_parallel == 1:
        return
    rule_out_sharing(model, "train.sequence_parallel")
    check_split(model, config)
    if attention_in_use(model) == "sdpa":  # transformers' own would see only this rank's part
        is_native = wanted == "auto" and native.serves(torch.empty(0, device=device))
        use_attention(model, NATIVE if is_native else "sdpa")


def check_split(model: PreTrainedModel, config: Config) -> None:
    """Refuse sequence parallelism for a model whose sequences cannot be split over ranks."""
    parts = config.train.sequence_parallel
    if parts > 1 and (reason := why_unsplit(model)):
        raise UserError(f"train.sequence_parallel={parts} cannot serve {reason}; set it to 1")


def _use_named_kernel(model: PreTrainedModel, config: Config, device: torch.device) -> None:
    name = config.model.attention
    use_attention(model, name)
    fault = check_attention(KERNELS[name], device, DTYPES[config.train.precision], head_size(model))
    if config.train.fp32_warmup_steps and uses_transformers_flash(model):
        fault = "this model cannot take it during train.fp32_warmup_steps"
    if fault:
        raise UserError(f"model.attention={name} cannot run here: {fault}")


def _use_fastest_kernel(model: PreTrainedModel, config: Config, device: torch.device) -> None:
    """Take the first kernel that passes its self-check, or else leave the model as it is."""
    if device.type == "cpu":
        calls_it_itself = architecture_of(model.config).is_ours
        if not (calls_it_itself or config.train.compile) and native.serves(torch.empty(0)):
            use_attention(model, NATIVE)
        return
    problem = device, DTYPES[config.train.precision], head_size(model)
    if why_unsuited(*problem):
        return
    for name, kernel in KERNELS.items():
        if name == FLASH and not is_flash_attn_2_available():
            continue
        if not (fault := check_attention(kernel, *problem)):
            use_attention(model, name)
            return
        logger.warning("%s attention is left out, and a slower one may run: %s", name, fault)
