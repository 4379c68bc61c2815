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
    use_attention,
    uses_transformers_flash,
)
from moe_train.models.isolation import why_unsplit
from moe_train.records import DTYPES
from moe_train_kernels import native
from moe_train_kernels.varlen import check_attention, why_unsuited

logger = logging.getLogger(__name__)


def choose_attention(model: PreTrainedModel, config: Config, device: torch.device) -> None:
    _choose_kernel(model, config, device)
    if config.train.sequence_parallel == 1:
        return
    check_split(model, config)
    if attention_in_use(model) == "sdpa":
        is_native = config.model.attention == "auto" and native.serves(
            torch.empty(0, device=device)
        )
        use_attention(model, NATIVE if is_native else "sdpa")


def check_split(model: PreTrainedModel, config: Config) -> None:
    if (parts := config.train.sequence_parallel) > 1 and (reason := why_unsplit(model)):
        raise UserError(f"train.sequence_parallel={parts} cannot serve {reason}; set it to 1")


def _choose_kernel(model: PreTrainedModel, config: Config, device: torch.device) -> None:
    wanted = config.model.attention
    if wanted in ("sdpa", "eager") or (wanted == "auto" and misfit(model)):
        return
    if wanted == "auto" and device.type == "cpu":  # our own backbone calls the C++ kernel itself
        is_stock = not architecture_of(model.config).is_ours and not config.train.compile
        if is_stock and native.serves(torch.empty(0)):
            use_attention(model, NATIVE)
        return
    problem = device, DTYPES[config.train.precision], head_size(model)
    if wanted != "auto":
        use_attention(model, wanted)
        fault = check_attention(KERNELS[wanted], *problem)
        if config.train.fp32_warmup_steps and uses_transformers_flash(model):
            fault = "this model cannot take it during train.fp32_warmup_steps"
        if fault:
            raise UserError(f"model.attention={wanted} cannot run here: {fault}")
        return
    for name, kernel in () if why_unsuited(*problem) else KERNELS.items():
        if name == FLASH and not is_flash_attn_2_available():
            continue
        if not (fault := check_attention(kernel, *problem)):
            use_attention(model, name)
            return
        logger.warning("%s attention is left out, and a slower one may run: %s", name, fault)
