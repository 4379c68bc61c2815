"""The memory that one rank needs. docs/results.md says how close the estimate comes."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.config.routing import PASSES
from moe_train.config.seams import OPTIMIZERS
from moe_train.config.workload import Workload
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import KERNELS, attention_in_use, misfit
from moe_train.models.components import blocks_of
from moe_train.models.counts import size_of
from moe_train.models.held_weights import weight_shapes
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm
from moe_train.optim.trial import values_per_weight
from moe_train_kernels.cross_entropy import CHUNK_LOGITS_GPU

Shapes = dict[Tensor, tuple[int, ...]]

# Python, torch and transformers, and what the allocator holds on to. A GPU's own is not counted.
_PROCESS_BYTES = 600_000_000
_DEEPSPEED_BYTES = 150_000_000
# DeepSpeed's defaults, in elements.
_DEFAULT_BUCKET_SIZE = 500_000_000
_DEFAULT_LIVE_PARAMETERS = 1_000_000_000


class Weights(NamedTuple):
    """The size of a set of parameters."""

    total: int
    trained: int
    narrow: int  # frozen in fewer than 32 bits
    narrow_bytes: int

    @classmethod
    def of(cls, shapes: Shapes, parameters: Iterable[Tensor]) -> Self:
        _count = partial(_weights_in, shapes)
        distinct = set(parameters)
        narrow = [parameter for parameter in distinct if parameter.itemsize < 4]
        return cls(
            total=_count(distinct),
            trained=_count(parameter for parameter in distinct if parameter.requires_grad),
            narrow=_count(narrow),
            narrow_bytes=sum(parameter.nbytes for parameter in narrow),
        )

    def nbytes(self, width: int) -> int:
        """Return their bytes if each one that is not narrow takes `width`."""
        return width * (self.total - self.narrow) + self.narrow_bytes


class ModelSizes(NamedTuple):
    """What the memory model needs to know of a model. Counts are of parameters."""

    whole: Weights
    experts: Weights  # all routed experts together
    # Trained, and in a block or at either end. Any other may be for images, and get no gradient.
    surely_trained: int
    trained_blocks: int
    largest_block: int
    largest_block_experts: int
    outside_blocks: int
    largest_quantized: int
    vocabulary: int
    has_fused_norms: bool
    trains_output: bool
    holds_whole_logits: bool  # or else the loss takes them a chunk at a time
    attention: str  # the kernel that it would get in a 16-bit run on a GPU
    extra_activations: tuple[int, int]  # as its `Architecture` gives them

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Measure a model that no engine has sharded. It may be empty."""
        shapes = weight_shapes(model)
        weights_of = partial(Weights.of, shapes)
        _count = partial(_weights_in, shapes)
        blocks = blocks_of(model)
        stacks_by_layer = [list(layer.stack.stacks().values()) for layer in moe_layers(model)]
        embedding = model.get_input_embeddings().weight
        output = model.get_output_embeddings().weight
        quantized = [weight for weight in model.parameters() if not weight.is_floating_point()]
        return cls(
            whole=weights_of(model.parameters()),
            experts=weights_of(stack for stacks in stacks_by_layer for stack in stacks),
            surely_trained=weights_of([*blocks.parameters(), embedding, output]).trained,
            trained_blocks=sum(weights_of(block.parameters()).trained > 0 for block in blocks),
            largest_block=max(map(size_of, blocks), default=0),
            largest_block_experts=max(map(_count, stacks_by_layer), default=0),
            outside_blocks=size_of(model) - size_of(blocks),
            largest_quantized=max((_count([weight]) for weight in quantized), default=0),
            vocabulary=len(embedding),
            has_fused_norms=any(isinstance(module, FusedRMSNorm) for module in model.modules()),
            trains_output=output.requires_grad,
            holds_whole_logits=logit_scale(model) is None,
            attention=attention_in_use(model) if misfit(model) else "varlen",
            extra_activations=architecture_of(model.config).extra_activations(),
        )


class Memory(NamedTuple):
    """Bytes on one rank's device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int  # gathered weights, copies made in the update, and on a CPU the process itself
    offloaded: int  # on the host, beside a GPU

    @property
    def total(self) -> int:
        return sum(self) - self.offloaded


class MemoryModel:
    """A rank's memory for one stage of a workload, whose precision is no longer `auto`.

    `estimate` and `lower_bound` divide the weights and the optimizer's state among the ranks in
    the same way. The bound leaves out whatever some engine, kernel or objective can do without.
    A width is the bytes of one value.
    """

    def __init__(self, workload: Workload, sizes: ModelSizes, on_gpu: bool) -> None:
        self._workload = workload
        self._config = workload.config
        self._sizes = sizes
        self._on_gpu = on_gpu
        self._ranks = workload.layout.ranks
        self._zero_stage = workload.layout.stage  # FSDP2 counts as stage 3
        self._deepspeed = workload.layout.deepspeed
        self._deepspeed_settings = workload.deepspeed_settings(on_gpu) or {}
        # The share of the routed experts that expert parallelism leaves to other ranks.
        self._elsewhere = 1 - 1 / self._config.train.expert_parallel
        self._stored_width = 2 if workload.holds_16_bits(on_gpu) else 4
        # Of a weight as the model computes with it.
        self.gathered_width = 2 if workload.gathers_16_bits(on_gpu) else self._stored_width

    def estimate(self) -> Memory:
        """Return the expected peak of a step."""
        trained = self._sizes.whole.trained
        stepped = self._stepped(trained)
        summed_in = self._deepspeed_settings.get("data_types", {}).get("grad_accum_dtype")
        gradient_width = 4 if summed_in == "fp32" else self._stored_width
        gradients = gradient_width * (stepped if self._zero_stage >= 2 else self._local(trained))
        # DeepSpeed steps an fp32 copy of the weights, with a flat fp32 copy of their gradients.
        has_copies = self._deepspeed and (self._zero_stage or self._stored_width == 2)
        copy = 4 * stepped if has_copies else 0
        optimizer = 4 * self.optimizer_values() * stepped + copy
        activations = self._activations() + self._widened_weights()

        weights, offloaded = self._weights()
        if self._offloads_optimizer:
            offloaded += optimizer + copy
            optimizer = copy = 0
        overhead = self._in_flight()
        # The gradients' copy comes when the activations have gone. A GPU reuses their memory, and
        # glibc keeps it for the next step.
        if self._on_gpu:
            overhead += max(0, copy - activations)
        else:
            overhead += copy + _PROCESS_BYTES + (_DEEPSPEED_BYTES if self._deepspeed else 0)
        return Memory(*map(int, (weights, gradients, optimizer, activations, overhead, offloaded)))

    def lower_bound(self) -> Memory:
        """Return what a rank is sure to hold: in the update, or before backward if that is more."""
        optim = self._config.optim
        # A user's optimizer may keep its state in fewer bits.
        values = values_per_weight(optim, 1) if optim.name in OPTIMIZERS.built_in else 0
        # A sharded update is in fp32.
        width = 4 if self._zero_stage else self._stored_width
        gradients = width * self._stepped(self._sizes.surely_trained)
        optimizer = values * gradients

        weights, offloaded = self._weights()
        if self._offloads_optimizer:
            offloaded += gradients + optimizer
            gradients = optimizer = 0
        in_update = Memory(*map(int, (weights, gradients, optimizer, 0, 0, offloaded)))
        before_backward = in_update._replace(
            gradients=0, optimizer=0, activations=self._least_activations()
        )
        return max(in_update, before_backward, key=lambda memory: memory.total)

    def optimizer_values(self) -> float:
        """Return how many values the optimizer keeps for the mean trained weight."""
        in_blocks = 1 - self._sizes.outside_blocks / self._sizes.whole.total
        return values_per_weight(self._config.optim, in_blocks)

    def kept_gathered(self) -> float:
        """Return the share of a rank's weights that ZeRO-3 holds from forward to backward.

        Its prefetching runs ahead up to a limit, and what it has met again is not released.
        """
        if self._deepspeed is None:
            return 0
        live = self._deepspeed.get("zero_optimization.stage3_max_live_parameters")
        if live is None:
            live = _DEFAULT_LIVE_PARAMETERS
        return min(1, float(live) / self._local_count)

    # The weights, and how the ranks divide them.

    @property
    def _local_count(self) -> float:
        """The parameters that this rank computes with."""
        return self._sizes.whole.total - self._elsewhere * self._sizes.experts.total

    @property
    def _local_block(self) -> float:
        """The parameters of the largest block that this rank computes with."""
        return self._sizes.largest_block - self._elsewhere * self._sizes.largest_block_experts

    @property
    def _wide_share(self) -> float:
        """The share of the parameters that are not narrow."""
        return 1 - self._sizes.whole.narrow / self._sizes.whole.total

    @property
    def _offloads_optimizer(self) -> bool:
        return bool(self._on_gpu and self._deepspeed and self._deepspeed.offloads)

    def _local(self, trained: int) -> float:
        """Return how many of so many trained parameters this rank computes with."""
        return trained - self._elsewhere * self._sizes.experts.trained

    def _stepped(self, trained: int) -> float:
        """Return how many of so many trained parameters this rank's optimizer updates."""
        return trained / self._ranks if self._zero_stage else self._local(trained)

    def _weights(self) -> tuple[float, float]:
        """Return the bytes of this rank's weights on its device, and on the host beside a GPU."""
        whole = self._sizes.whole.nbytes(self._stored_width)
        if self._zero_stage < 3:
            return whole - self._elsewhere * self._sizes.experts.nbytes(self._stored_width), 0
        shard = whole / self._ranks
        place = self._deepspeed and self._deepspeed.get("zero_optimization.offload_param.device")
        return (0, shard) if self._on_gpu and place == "cpu" else (shard, 0)

    def _in_flight(self) -> float:
        """Return the bytes of the gradients being reduced, and of the weights being gathered."""
        sizes = self._sizes
        width = self.gathered_width
        # A block's whole gradient exists before it is reduced.
        in_flight = width * self._local_block * sizes.whole.trained / sizes.whole.total
        if self._zero_stage == 3:
            mean_width = sizes.whole.nbytes(width) / sizes.whole.total
            copied = self._local_count
            if self._config.train.expert_parallel == self._ranks:  # no expert has a replica
                copied -= sizes.experts.total / self._ranks
            kept = mean_width * self.kept_gathered() * copied
            two_blocks = 2 * mean_width * self._local_block
            in_flight += max(kept, two_blocks + max(2, mean_width) * sizes.outside_blocks)
        if self._deepspeed_settings and self._zero_stage:
            zero = self._deepspeed_settings["zero_optimization"]
            bucket = float(zero.get("reduce_bucket_size", _DEFAULT_BUCKET_SIZE))
            # One bucket fills while another is being reduced, and gloo copies both.
            buckets = 2 if self._on_gpu else 4
            in_flight += buckets * width * min(bucket, self._local_count)
        return in_flight

    def _widened_weights(self) -> float:
        """Return the bytes of the copies of weights that are cast or expanded for a pass."""
        train = self._config.train
        is_mixed = train.precision != "fp32"
        copies = 0.0
        if is_mixed and self.gathered_width == 4:
            # Autocast keeps its copy of each weight for backward, and the expert op does not.
            outside_experts = self._sizes.whole.total - self._sizes.experts.total
            kept = 0 if train.activation_checkpointing else outside_experts
            copies += 2 * self._wide_share * (kept + self._local_block)
        if self._on_gpu:  # it expands a quantised weight whole, and a CPU an expert at a time
            copies += (2 if is_mixed else 4) * self._sizes.largest_quantized / train.expert_parallel
        return copies

    # The activations of one micro-batch.

    @property
    def _activation_width(self) -> int:
        train = self._config.train
        return 4 if train.precision == "fp32" or train.fp32_warmup_steps else 2

    def _least_activations(self) -> int:
        """Return the largest of three things that a forward pass must hold, in 16 bits."""
        if not self._config.objective.is_built_in:  # it may cut its batches down
            return 0
        model = self._config.model
        # A block that learns keeps its input, also with activation checkpointing.
        values = [model.hidden_size * max(1, self._sizes.trained_blocks)]
        if model.attention == "eager":  # one layer's scores
            values.append(model.heads * self._config.data.seq_len)
        if self._sizes.experts.total and not model.paths.enabled:  # a built-in router's logits
            values += [pool.experts for pool in model.moe.pools() if ":" not in pool.router]
        return 2 * max(values) * self._workload.micro_batch_tokens

    def _activations(self) -> float:
        """Return the bytes that are kept for backward, with the most that passes meanwhile."""
        model = self._config.model
        width = self._activation_width
        routed_layers = len(model.moe.routed_blocks(model.layers))
        dense_mlp = width * (model.hidden_size + 4 * model.mlp_size)
        mlps = [self._routed_mlp()] * routed_layers + [dense_mlp] * (model.layers - routed_layers)
        rest_of_block = self._norms() + self._attention()
        between_blocks, mixing = self._connections()
        if self._config.train.activation_checkpointing:
            block_inputs = self.gathered_width * model.hidden_size * model.layers
            blocks = block_inputs + rest_of_block + max(mlps) + 2 * mixing
        else:
            blocks = sum(mlps) + model.layers * (rest_of_block + mixing)
        outside_blocks = 4 * 4 * model.hidden_size
        kept = self._workload.micro_batch_tokens * (blocks + between_blocks + outside_blocks)
        if self._sizes.trains_output:  # its gradient, and a scaled copy
            kept += 2 * 4 * self._sizes.vocabulary * model.hidden_size
        return kept + self._passing()

    def _norms(self) -> float:
        """Return the bytes that a block's norms keep for one token."""
        model = self._config.model
        width = self._activation_width
        queries_and_keys = (model.heads + model.kv_heads) * model.head_size
        if self._on_gpu and self._sizes.has_fused_norms:  # such a norm keeps only its input
            return 2 * self.gathered_width * model.hidden_size + width * queries_and_keys
        copies = 1 if width == 4 and not self._on_gpu else 2  # the normed values too, in fp32
        return copies * 4 * (2 * model.hidden_size + queries_and_keys)

    def _attention(self) -> float:
        """Return the bytes that a block's attention keeps for one token."""
        model = self._config.model
        width = self._activation_width
        length = self._config.data.seq_len
        queries = model.heads * model.head_size
        kernel = self._sizes.attention if model.attention == "auto" else model.attention
        if kernel == "eager":  # in 16 bits, the scores are also kept in fp32
            scores = length * model.heads * (3 if width == 2 else 1)
        elif kernel in KERNELS and self._on_gpu and width == 2:
            scores = 0
        else:  # the mask
            scores = length
        parts = self._workload.batching.parts
        if parts > 1:  # the output is kept by heads, and again by positions
            scores = queries + (scores * parts if self._on_gpu else 0)
        return width * (model.hidden_size + 4 * queries + scores)

    def _routed_mlp(self) -> float:
        """Return the bytes that an MoE layer keeps for one token."""
        model = self._config.model
        moe = model.moe
        width = self._activation_width
        slots = sum(pool.slots for pool in moe.pools())
        inner_values = (2 * slots + 4 * moe.shared_experts) * moe.expert_size
        kept = width * (model.hidden_size + inner_values)
        kept += 3 * 4 * moe.experts  # the router works in fp32
        if width == 2:
            kept += 4 * model.hidden_size
        if self._config.train.expert_parallel > 1:  # the tokens that arrive
            kept += width * moe.top_k * model.hidden_size
        paths = model.paths
        if not paths.enabled:
            return kept
        passes = max(paths.budget, 1 if paths.warmup_steps else 0)
        if paths.force:
            passes = PASSES[paths.force]
        # A pass also keeps its output, and its norm's input.
        return passes * (kept + 2 * width * model.hidden_size) + width * model.hidden_size

    def _connections(self) -> tuple[float, float]:
        """Return the bytes that connections keep for one token: between blocks, and in each."""
        model = self._config.model
        connections = model.connections
        if connections.kind == "layers":  # the sources, their norms, and any projections
            for_a_source = 2 * 4 * model.hidden_size
            if connections.mixing == "head":
                heads = model.heads + 2 * model.kv_heads
                for_a_source += self._activation_width * heads * model.head_size
            return 0, (model.layers + 1) / 2 * for_a_source
        return self._sizes.extra_activations

    def _passing(self) -> float:
        """Return the bytes of the largest temporaries: the logits, or one layer's backward."""
        model = self._config.model
        width = self._activation_width
        tokens = self._workload.micro_batch_tokens
        logits = self._sizes.vocabulary * tokens
        passing = 3 * 4 * logits if self._sizes.holds_whole_logits else 0
        if not self._on_gpu:
            return passing
        slots = tokens * sum(pool.slots for pool in model.moe.pools())
        expert_backward = width * slots * (3 * model.hidden_size + 8 * model.moe.expert_size)
        return max(passing, width * min(CHUNK_LOGITS_GPU, logits), expert_backward)


def _weights_in(shapes: Shapes, parameters: Iterable[Tensor]) -> int:
    """Return how many weights the tensors stand for. A quantised one holds several in a byte."""
    return sum(math.prod(shapes[parameter]) for parameter in parameters)
