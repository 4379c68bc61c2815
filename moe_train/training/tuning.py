"""Sets a model up to run fast: its expert kernel, TF32 and compilation."""

import torch

from moe_train.config.job import Job
from moe_train.errors import UserError
from moe_train.models.fused import takes_native_attention
from moe_train.models.moe_layer import Experts
from moe_train.models.routed_lm import RoutedConfig, RoutedForCausalLM
from moe_train.training.precision import DTYPES
from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.selection import choose_backend, load_backend


def choose_kernels(job: Job, backbone: RoutedConfig, device: torch.device) -> str:
    """Check the kernels on the real device, and describe those that will run."""
    config, train, moe = job.config, job.config.train, job.config.model.moe
    dtype = DTYPES[train.precision]
    if device.type == "cuda" and dtype == torch.float32:
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
    loss = "native" if native.serves(torch.empty(0, dtype=dtype, device=device)) else "torch"
    norms = "compiled" if train.compile else loss
    own = norms == "native" and takes_native_attention(backbone, job.batching.micro_batch_size)
    attention = "native" if own else backbone._attn_implementation
    others = f"chunked cross-entropy ({loss}), norms ({norms}), attention ({attention})"
    if not moe.experts:
        return others
    name: str = train.expert_kernel
    if name == "auto":
        tokens = job.batching.micro_batch_size * config.data.seq_len
        shape = moe.experts // train.expert_parallel, config.model.hidden_size, moe.expert_size
        name = choose_backend(device, dtype, shape, tokens, moe.top_k)
    try:
        load_backend(name, device, dtype)
    except Unavailable as error:
        raise UserError(f"train.expert_kernel={name} cannot run here: {error}") from error
    return f"fused experts ({name}), {others}"


def tune_model(model: RoutedForCausalLM, job: Job) -> None:
    train = job.config.train
    for module in model.modules():
        if isinstance(module, Experts):
            module.backend = train.expert_kernel
    if train.compile:
        # Block by block, so that all share one graph. Under checkpointing, inside the checkpoint.
        for block in model.model.layers:
            for module in block.children() if train.activation_checkpointing else [block]:
                module.compile()
