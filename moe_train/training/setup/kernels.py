"""Sets a model up to run fast: its expert kernel, TF32 and compilation."""

from functools import partial

import torch
from transformers import PreTrainedModel

from moe_train.config.job import Job
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine
from moe_train.engines.factory import start_engine
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import NATIVE, attention_in_use, takes_native
from moe_train.models.components import blocks_of
from moe_train.models.moe.experts import Experts, is_factor, shape_of
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm, takes_native_attention
from moe_train.optim.optimizers import make_optimizer
from moe_train.records import DTYPES
from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.cross_entropy import loss_kernel
from moe_train_kernels.selection import choose_backend, load_backend


def choose_kernels(job: Job, model: PreTrainedModel, device: torch.device) -> str:
    """Check the kernels on the real device, and describe those that will run."""
    config, train, backbone = job.config, job.config.train, model.config
    ours, layers = architecture_of(backbone).is_ours, moe_layers(model)
    dtype = DTYPES[train.precision]
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
    loss, rows = loss_kernel(device, dtype), job.batching.micro_batch_size
    length = config.data.seq_len
    is_native = native.serves(torch.empty(0, device=device))
    norms = "native" if is_native else "torch"
    if not any(isinstance(module, FusedRMSNorm) for module in model.modules()):
        norms = "the model's own"
    norms, attention = "compiled" if train.compile else norms, attention_in_use(model)
    if ours and norms == "native":
        attention = NATIVE if takes_native_attention(backbone, rows, length) else attention
    elif attention == NATIVE and not takes_native(backbone, rows, length):
        attention = "sdpa"
    chunked = logit_scale(model)
    loss = f"chunked cross-entropy ({loss})" if chunked else "whole logits (the model reworks them)"
    others = f"{loss}, norms ({norms}), attention ({attention})"
    experts = dict.fromkeys(_expert_kernel(job, layer.stack, device) for layer in layers)
    return ", ".join([*experts, others])


def _expert_kernel(job: Job, stack: Experts, device: torch.device) -> str:
    if stack.why_unfused:
        return f"the model's own experts ({stack.why_unfused})"
    train, moe = job.config.train, job.config.model.moe
    dtype, stacks = DTYPES[train.precision], stack.stacks()
    name: str = train.expert_kernel
    if name == "auto":
        tokens = job.micro_batch_tokens
        sides = shape_of(stacks["down_proj"])[1:]
        sides = sides[::-1] if stack.is_transposed else sides
        shape = moe.experts // train.expert_parallel, *sides
        rank = train.lora.rank * any(map(is_factor, stacks))
        name = choose_backend(device, dtype, shape, tokens, moe.top_k, rank, stack.variant)
    try:
        load_backend(name, device, dtype)
    except Unavailable as error:
        raise UserError(f"train.expert_kernel={name} cannot run here: {error}") from error
    return f"fused experts ({name})"


def tuned_engine(model: PreTrainedModel, job: Job, ranks: Ranks) -> Engine:
    """With the job's optimizer, and before the weights have their values."""
    train = job.config.train
    engine = start_engine(model, partial(make_optimizer, job.config.optim), job, ranks)
    for module in model.modules():
        if isinstance(module, Experts):
            module.backend = train.expert_kernel
    if train.compile:
        # Block by block, so that all share one graph. Under checkpointing, inside the checkpoint.
        for block in blocks_of(model):
            for module in block.children() if train.activation_checkpointing else [block]:
                module.compile()
    return engine
