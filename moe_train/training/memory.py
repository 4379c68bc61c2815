"""Estimates a rank's peak memory. docs/results.md says how close it comes."""

import math
from typing import NamedTuple, Self

from transformers import PreTrainedModel

from moe_train.config.model import ModelConfig
from moe_train.config.routing import PASSES
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.models.attention import KERNELS, attention_in_use, misfit
from moe_train.models.components import blocks_of
from moe_train.models.counts import size_of
from moe_train.models.moe.experts import shape_of
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm
from moe_train.optim.trial import values_per_weight
from moe_train_kernels.cross_entropy import CHUNK_LOGITS_GPU
from moe_train_kernels.quantization import is_quantized

# Python, torch and transformers, and what the allocator holds on to. A GPU's own is not counted.
_PROCESS_BYTES, _DEEPSPEED_BYTES = 600_000_000, 150_000_000
_DEFAULT_BUCKET, _DEFAULT_LIVE = 500_000_000, 1_000_000_000  # DeepSpeed's, in elements
# Of a device's memory. The rest is for the estimate's error, fragmentation and workspaces.
SAFE_SHARE = 0.8


class Sizes(NamedTuple):
    """Of a model. Counts are of parameters."""

    total: int
    trained: int
    experts: int  # all routed experts together
    trained_experts: int
    block: int  # the largest one
    block_experts: int
    outside: int  # of all blocks
    vocabulary: int
    narrow: int  # those that are frozen in fewer than 32 bits
    narrow_bytes: int
    narrow_experts: int  # the part of those two that is routed experts
    narrow_expert_bytes: int
    quantized: int  # the largest quantised weight
    has_fused_norms: bool
    trains_output: bool
    whole_logits: bool
    attention: str  # the kernel that it would get in a 16-bit run on a GPU

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        total, blocks = size_of(model), blocks_of(model)
        narrow = [p for p in model.parameters() if p.itemsize < 4]
        by_layer = [list(layer.stack.stacks().values()) for layer in moe_layers(model)]
        experts = [sum(math.prod(shape_of(p)) for p in own) for own in by_layer]
        stacks = {p for own in by_layer for p in own}
        return cls(
            total=total,
            trained=sum(p.numel() for p in model.parameters() if p.requires_grad),
            experts=sum(experts),
            trained_experts=sum(p.numel() for p in stacks if p.requires_grad),
            block_experts=max(experts, default=0),
            block=max(map(size_of, blocks)),
            outside=total - size_of(blocks),
            vocabulary=len(model.get_input_embeddings().weight),
            narrow=sum(math.prod(shape_of(p)) for p in narrow),
            narrow_bytes=sum(p.nbytes for p in narrow),
            narrow_experts=sum(math.prod(shape_of(p)) for p in narrow if p in stacks),
            narrow_expert_bytes=sum(p.nbytes for p in narrow if p in stacks),
            quantized=max((math.prod(shape_of(p)) for p in narrow if is_quantized(p)), default=0),
            has_fused_norms=any(isinstance(m, FusedRMSNorm) for m in model.modules()),
            trains_output=model.get_output_embeddings().weight.requires_grad,
            whole_logits=logit_scale(model) is None,
            attention=attention_in_use(model) if misfit(model) else "varlen",
        )


class Memory(NamedTuple):
    """In bytes, on the rank's device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int  # gathered weights, copies made in the update, and on a CPU the process itself
    offloaded: int  # on the host, beside a GPU

    @property
    def total(self) -> int:
        return sum(self) - self.offloaded


def optimizer_states(config: Config, sizes: Sizes) -> float:
    """Values kept for each parameter."""
    return values_per_weight(config.optim, 1 - sizes.outside / sizes.total)


def kept_gathered(workload: Workload, sizes: Sizes) -> float:
    """The share of a rank's weights that ZeRO-3 holds from a forward pass to its backward pass.

    Its prefetching runs ahead up to a limit, and what it has met again is not released.
    """
    if (file := workload.layout.deepspeed) is None:
        return 0
    live = file.get("zero_optimization.stage3_max_live_parameters")
    held = sizes.total - sizes.experts * (1 - 1 / workload.config.train.expert_parallel)
    return min(1, float(_DEFAULT_LIVE if live is None else live) / held)


def estimate_memory(workload: Workload, sizes: Sizes, on_gpu: bool) -> Memory:
    config, ranks, file = workload.config, workload.layout.ranks, workload.layout.deepspeed
    settings, native = workload.deepspeed_settings(on_gpu), workload.holds_16_bits(on_gpu)
    width = 2 if native else 4  # of a weight and of its gradient
    stage = workload.layout.stage
    held = sizes.total - sizes.experts + sizes.experts / config.train.expert_parallel
    block = sizes.block - sizes.block_experts * (1 - 1 / config.train.expert_parallel)
    part = sizes.total / ranks if stage else held  # that this rank's optimizer steps

    whole = width * (sizes.total - sizes.narrow) + sizes.narrow_bytes
    experts = width * (sizes.experts - sizes.narrow_experts) + sizes.narrow_expert_bytes
    elsewhere = experts * (1 - 1 / config.train.expert_parallel)
    weights = whole / ranks if stage == 3 else whole - elsewhere
    learning = sizes.trained / sizes.total
    summed = settings.get("data_types", {}).get("grad_accum_dtype") if settings else None
    gradients = (4 if summed == "fp32" else width) * learning * (part if stage >= 2 else held)
    # DeepSpeed steps an fp32 copy of the weights, with a flat fp32 copy of their gradients.
    copies = 4 * learning * part if file and (stage or native) else 0
    optimizer = 4 * optimizer_states(config, sizes) * learning * part + copies
    narrow = config.train.precision != "fp32"
    if workload.gathers_16_bits(on_gpu):
        width = 2  # as the model computes with them
    activations = _activations(workload, sizes, on_gpu, width)
    wide = 1 - sizes.narrow / sizes.total
    if narrow and width == 4:  # autocast keeps its copy of each weight, and the expert op does not
        cast = 0 if config.train.activation_checkpointing else sizes.total - sizes.experts
        activations += 2 * wide * (cast + block)
    if on_gpu:  # it expands a quantised weight whole, where a CPU takes an expert at a time
        activations += (2 if narrow else 4) * sizes.quantized / config.train.expert_parallel
    # A block's whole gradient exists before it is reduced. Sharded weights are gathered as well.
    in_flight = width * learning * block
    if stage == 3:
        gathered = width * wide + sizes.narrow_bytes / sizes.total
        # Experts that have no replica are not copied.
        unshared = sizes.experts / ranks if config.train.expert_parallel == ranks else 0
        kept = gathered * kept_gathered(workload, sizes) * (held - unshared)
        in_flight += max(kept, gathered * 2 * block + max(2, gathered) * sizes.outside)
    offloaded = 0.0
    if file and file.offloads and on_gpu:
        offloaded, optimizer, copies = optimizer + copies, 0, 0
    if settings and stage:  # a bucket that fills while another is being reduced
        bucket = settings["zero_optimization"].get("reduce_bucket_size", _DEFAULT_BUCKET)
        in_flight += (2 if on_gpu else 4) * width * min(float(bucket), held)  # gloo copies them
    # The update's copies come when the activations have gone. A GPU reuses that memory; glibc
    # keeps it for the next step.
    process = _PROCESS_BYTES + (_DEEPSPEED_BYTES if file else 0)
    overhead = in_flight + (max(0, copies - activations) if on_gpu else copies + process)
    return Memory(*map(int, (weights, gradients, optimizer, activations, overhead, offloaded)))


def _activations(workload: Workload, sizes: Sizes, on_gpu: bool, residual: int) -> float:
    """What one micro-batch keeps for backward. `residual` is the width of a weight."""
    model, moe, length = (
        workload.config.model,
        workload.config.model.moe,
        workload.config.data.seq_len,
    )
    width = (
        4
        if workload.config.train.precision == "fp32" or workload.config.train.fp32_warmup_steps
        else 2
    )
    hidden, queries = model.hidden_size, model.heads * model.head_size
    normed_heads = queries + model.kv_heads * model.head_size
    if on_gpu and sizes.has_fused_norms:  # a fused norm keeps its input
        norms = 2 * residual * hidden + width * normed_heads
    else:  # another also keeps the normed values, in fp32
        norms = 4 * (2 * hidden + normed_heads) * (1 if width == 4 and not on_gpu else 2)
    kernel = sizes.attention if model.attention == "auto" else model.attention
    scores = length * (model.heads * (3 if width == 2 else 1) if kernel == "eager" else 1)
    if on_gpu and width == 2 and kernel in KERNELS:
        scores = 0
    if workload.batching.parts > 1:  # attention's output is kept by heads, and again by positions
        scores = queries + (scores * workload.batching.parts if on_gpu else 0)
    attention = width * (hidden + 4 * queries + scores)
    dense = width * (hidden + 4 * model.mlp_size)
    slots = sum(pool.slots for pool in moe.pools())
    routed: float = width * (hidden + (2 * slots + 4 * moe.shared_experts) * moe.expert_size)
    routed += 4 * 3 * moe.experts + (4 * hidden if width == 2 else 0)  # the router's, in fp32
    if workload.config.train.expert_parallel > 1:
        routed += width * moe.top_k * hidden  # the tokens that arrive
    if (paths := model.paths).enabled:  # a pass also keeps its output, and its norm's input
        warm_up = 1 if paths.warmup_steps else 0
        passes = PASSES[paths.force] if paths.force else max(paths.budget, warm_up)
        routed = passes * (routed + 2 * width * hidden) + width * hidden
    routed_layers = len(moe.routed_blocks(model.layers))
    blocks = [routed] * routed_layers + [dense] * (model.layers - routed_layers)
    per_token = sum(norms + attention + block for block in blocks)
    kept, recomputed = _connections(model, width)
    per_token += kept + model.layers * recomputed
    if workload.config.train.activation_checkpointing:
        block_inputs = residual * hidden * model.layers
        per_token = block_inputs + kept + norms + attention + max(blocks) + 2 * recomputed
    # The output matrix's gradient, and its scaled copy.
    loss = 2 * 4 * sizes.vocabulary * hidden if sizes.trains_output else 0
    tokens = workload.micro_batch_tokens
    passing = 3 * 4 * sizes.vocabulary * tokens if sizes.whole_logits else 0
    if on_gpu:  # a chunk of logits, or later one layer's backward, which has a row for each slot
        chunk = width * min(CHUNK_LOGITS_GPU, sizes.vocabulary * tokens)
        passing = max(passing, chunk, tokens * width * slots * (3 * hidden + 8 * moe.expert_size))
    return tokens * (per_token + 4 * 4 * hidden) + loss + passing


def _connections(model: ModelConfig, width: int) -> tuple[float, float]:
    """For a token: what stays between the blocks, and what the mean block keeps."""
    hidden, connections = model.hidden_size, model.connections
    if connections.kind == "heads":  # each head's input and output, and the normed input
        return 2 * 4 * model.layers * model.heads * hidden, 4 * model.heads * hidden
    if connections.kind == "layers":  # the sources, their norms, and any projections
        heads = model.heads + 2 * model.kv_heads
        projected = heads * model.head_size if connections.mixing == "head" else 0
        return 0, (model.layers + 1) / 2 * (2 * 4 * hidden + width * projected)
    return 0, 0
