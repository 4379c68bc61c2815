"""Sets a model up to run fast: its expert kernel, TF32 and compilation."""

import torch
from transformers import PreTrainedModel

from moe_train.config.workload import Workload
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import NATIVE, attention_in_use, suits_native_sinks, takes_native
from moe_train.models.components import blocks_of
from moe_train.models.held_weights import encodings, weight_shapes
from moe_train.models.hf.delta_net import fused_delta_nets, heads_of
from moe_train.models.moe.experts import Experts, is_adapter_tensor
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.mtp.heads import head_layers
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm, takes_native_attention
from moe_train.progress import progress
from moe_train.records import DTYPES
from moe_train_kernels import experts_grouped, native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.cross_entropy import loss_kernel
from moe_train_kernels.delta_rule import delta_rule_kernel
from moe_train_kernels.norms import check_triton_norm
from moe_train_kernels.selection import load_backend, rank_backends


@progress("checking the kernels")
def choose_kernels(workload: Workload, model: PreTrainedModel, device: torch.device) -> str:
    """Check the kernels on the real device, and describe those that will run."""
    train = workload.config.train
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = train.tf32
        torch.backends.cudnn.allow_tf32 = train.tf32  # for convolutions, where torch has it on
    experts = (_expert_kernel(workload, layer.stack, device) for layer in moe_layers(model))
    if logit_scale(model):
        loss = f"chunked cross-entropy ({loss_kernel(device, DTYPES[train.precision])})"
    else:
        loss = "whole logits (the model reworks them)"
    norms = _norm_kernel(model, device, train.compile)
    attention = _attention_kernel(workload, model, has_native_norms=norms == "native")
    kernels = [*dict.fromkeys(experts), loss, f"norms ({norms})", f"attention ({attention})"]
    if layers := fused_delta_nets(model):
        like = torch.empty(1, dtype=DTYPES[train.precision], device=device)
        rule = "compiled" if train.compile else delta_rule_kernel(like, heads_of(layers[0]))
        kernels.append(f"delta rule ({rule})")
    return ", ".join(kernels)


def _norm_kernel(model: PreTrainedModel, device: torch.device, is_compiled: bool) -> str:
    if is_compiled:
        return "compiled"
    if not any(isinstance(module, FusedRMSNorm) for module in model.modules()):
        return "the model's own"
    if device.type == "cuda":
        return "torch" if check_triton_norm(device) else "triton"
    return "native" if native.serves(torch.empty(0, device=device)) else "torch"


def _attention_kernel(workload: Workload, model: PreTrainedModel, has_native_norms: bool) -> str:
    """Name the kernel that the micro-batches take. Our C++ one suits only some shapes."""
    rows = workload.batching.micro_batch_size
    chosen = attention_in_use(model)
    if architecture_of(model.config).is_ours and has_native_norms:
        return NATIVE if takes_native_attention(model.config, rows) else chosen
    if chosen == NATIVE and not takes_native(model.config, rows):
        return "eager" if suits_native_sinks(model) else "sdpa"
    return chosen


def _expert_kernel(workload: Workload, stack: Experts, device: torch.device) -> str:
    if stack.why_unfused:
        return f"the model's own experts ({stack.why_unfused})"
    train = workload.config.train
    dtype = DTYPES[train.precision]
    name = _expert_backends(workload, stack, device)[0]
    try:
        load_backend(name, device, dtype)
        if name == "grouped":
            experts_grouped.check_experts(device, dtype, _local_shape(workload, stack)[0])
    except Unavailable as error:
        raise UserError(f"train.expert_kernel={name} cannot run here: {error}") from error
    return f"fused experts ({name})"


def _expert_backends(workload: Workload, stack: Experts, device: torch.device) -> list[str]:
    """Return the back ends that this rank could take for fused experts, the best first."""
    train = workload.config.train
    if train.expert_kernel != "auto":
        return [train.expert_kernel]
    lora_rank = train.lora.rank if any(map(is_adapter_tensor, stack.stacks())) else 0
    first, second = map(encodings(stack.holder).get, stack.variant.matrices)
    return rank_backends(
        device,
        DTYPES[train.precision],
        _local_shape(workload, stack),
        workload.micro_batch_tokens,
        workload.config.model.moe.top_k,
        lora_rank,
        stack.variant,
        (first, second),
    )


def _local_shape(workload: Workload, stack: Experts) -> tuple[int, ...]:
    """Return this rank's part of `down_proj` as [E, d, n], before the engine has sharded it."""
    experts, *sides = weight_shapes(stack.holder)[stack.stacks()["down_proj"]]
    sides = sides[::-1] if stack.is_transposed else sides
    return experts // workload.config.train.expert_parallel, *sides


def _agree_on_backends(workload: Workload, stacks: list[Experts], ranks: Ranks) -> None:
    """Give every rank the first rank's fastest back end, among those that all can run."""
    by_rank = ranks.on_each(
        lambda: [_expert_backends(workload, stack, ranks.device) for stack in stacks]
    )
    for stack, first, *others in zip(stacks, *by_rank, strict=True):
        stack.backend = next(name for name in first if all(name in other for other in others))


def set_expert_backends(model: PreTrainedModel, workload: Workload, ranks: Ranks) -> None:
    """Give every stack of experts its kernel, the same on all ranks."""
    train = workload.config.train
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    for stack in stacks:
        stack.backend = train.expert_kernel
    if ranks.size > 1:
        _agree_on_backends(workload, [stack for stack in stacks if not stack.why_unfused], ranks)


def compile_blocks(model: PreTrainedModel, is_checkpointed: bool) -> None:
    """Compile block by block, so that all share one graph, and inside any checkpoint."""
    of_heads = [head.get_submodule("mtp_block") for head in head_layers(model)]
    for block in (*blocks_of(model), *of_heads):
        for module in block.children() if is_checkpointed else [block]:
            module.compile()
