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
from moe_train.models.moe.experts import Experts, is_factor
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm, takes_native_attention
from moe_train.optim.optimizers import make_optimizer
from moe_train.training.precision import DTYPES
from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.cross_entropy import loss_kernel
from moe_train_kernels.selection import choose_backend, load_backend


def choose_kernels(job: Job, model: PreTrainedModel, device: torch.device) -> str:
    """Check the kernels on the real device, and describe those that will run."""
    config, train, moe, backbone = job.config, job.config.train, job.config.model.moe, model.config
    ours, layers = architecture_of(backbone).is_ours, moe_layers(model)
    dtype = DTYPES[train.precision]
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
    loss, rows = loss_kernel(device, dtype), job.batching.micro_batch_size
    is_native = native.serves(torch.empty(0, device=device))
    norms = "native" if is_native else "torch"
    if not any(isinstance(module, FusedRMSNorm) for module in model.modules()):
        norms = "the model's own"
    norms, attention = "compiled" if train.compile else norms, attention_in_use(model)
    if ours and norms == "native" and dtype == torch.float32:
        attention = NATIVE if takes_native_attention(backbone, rows) else attention
    elif attention == NATIVE and not takes_native(backbone, rows, config.data.seq_len):
        attention = "sdpa"
    chunked = logit_scale(model)
    loss = f"chunked cross-entropy ({loss})" if chunked else "whole logits (the model reworks them)"
    others = f"{loss}, norms ({norms}), attention ({attention})"
    if not layers:
        return others
    if unfused := layers[0].stack.why_unfused:
        return f"the model's own experts ({unfused}), {others}"
    name: str = train.expert_kernel
    if name == "auto":
        tokens = job.batching.micro_batch_size * config.data.seq_len
        shape = moe.experts // train.expert_parallel, config.model.hidden_size, moe.expert_size
        rank = train.lora.rank * any(map(is_factor, layers[0].stack.stacks()))
        name = choose_backend(device, dtype, shape, tokens, moe.top_k, rank)
    try:
        load_backend(name, device, dtype)
    except Unavailable as error:
        raise UserError(f"train.expert_kernel={name} cannot run here: {error}") from error
    return f"fused experts ({name}), {others}"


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
