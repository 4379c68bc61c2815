"""The memory of one micro-batch's forward and backward pass, beside the weights themselves.

A width is the bytes of one value.
"""

import math
from typing import NamedTuple

from moe_train.config.routing import PASSES
from moe_train.config.workload import Workload
from moe_train.memory.sizes import Block, ModelSizes
from moe_train.models.attention import KERNELS, NATIVE
from moe_train_kernels.cross_entropy import CHUNK_LOGITS_GPU
from moe_train_kernels.delta_rule import Heads
from moe_train_kernels.experts_grouped import DECODED_PARTS
from moe_train_kernels.triton_tilings import RANK_TILE

# With activation checkpointing, an MTP head keeps its block's input, that of its three norms, and
# the two streams that it projects.
_STREAMS_IN_A_HEAD = 6


class Activations(NamedTuple):
    """Bytes at two moments of a pass, with the temporaries of each."""

    most: float  # around the loss, or in the backward pass of the last block
    at_the_end: float  # of the backward pass, when nearly all gradients exist


class ActivationModel:
    """Follows what each op of a block saves for backward, and what it allocates meanwhile."""

    def __init__(
        self, workload: Workload, sizes: ModelSizes, on_gpu: bool, weight_width: int
    ) -> None:
        """`weight_width` is that of trained weights in a pass, and so of the residual stream."""
        train = workload.config.train
        self._workload = workload
        self._config = workload.config
        self._model = workload.config.model
        self._sizes = sizes
        self._on_gpu = on_gpu
        self._tokens = workload.micro_batch_tokens
        self._slots = sum(pool.slots for pool in self._model.moe.pools())  # of one token
        self._stream_width = weight_width
        self._width = 4 if train.precision == "fp32" or train.fp32_warmup_steps else 2
        self._is_autocast = train.precision != "fp32" and weight_width == 4

    def estimate(self) -> Activations:
        model = self._model
        between_blocks, mixing = self._connections()
        blocks = set(self._sizes.blocks)
        kept = {block: self._kept(block) + self._tokens * mixing for block in blocks}
        backward = max(map(self._in_backward, blocks), default=0)
        one_block = max(kept.values(), default=0)
        stream = self._tokens * self._stream_width * model.hidden_size
        backward += 2 * stream  # its gradient, and what a block adds to that
        outside = self._tokens * (between_blocks + self._masks())
        loss = self._in_loss()
        if self._config.train.activation_checkpointing:
            outside += stream * (model.layers + _STREAMS_IN_A_HEAD * model.mtp)
            backward += one_block - stream + self._tokens * mixing  # it has its input already
            at_the_end = backward + stream
        else:
            outside += sum(kept[block] for block in self._sizes.blocks)
            at_the_end = one_block + backward
        # A GPU's allocator reuses what the loss has freed, and glibc may not.
        passing = max(loss, backward) if self._on_gpu else loss + backward
        return Activations(outside + passing, at_the_end)

    def least(self) -> int:
        """Return the largest of three things that a forward pass must hold, in 16 bits."""
        if not self._config.objective.is_built_in:  # it may cut its batches down
            return 0
        model = self._model
        # A block that learns keeps its input, also with activation checkpointing.
        learning_blocks = sum(block.whole.trained > 0 for block in self._sizes.blocks)
        values = [model.hidden_size * max(1, learning_blocks)]
        if model.attention == "eager":  # one layer's scores
            values.append(model.heads * self._config.data.seq_len)
        if self._sizes.experts.total and not model.paths.enabled:  # a built-in router's logits
            values += [pool.experts for pool in model.moe.pools() if ":" not in pool.router]
        return 2 * max(values) * self._tokens

    # What forward keeps for backward.

    def _kept(self, block: Block) -> float:
        """Return the bytes that a block keeps."""
        mixer = self._delta_net(block.delta_heads) if block.delta_heads else self._attention(block)
        for_a_token = self._norms(block) + mixer + self._mlps(block)
        # Autocast keeps its copy of each dense weight, and the expert op makes its own again.
        dense = block.whole.trained - block.experts.trained
        copies: float = 2 * dense if self._is_autocast else 0
        train = self._config.train
        if train.lora.dropout:  # the expert op gets its adapters' A already masked
            copies += self._stream_width * block.factors[0] / train.expert_parallel
        return self._tokens * for_a_token + copies

    def _inputs(self, readers: float) -> float:
        """Return the bytes that so many learning matrices keep of one token's normed stream.

        Under autocast, each keeps a cast of its own.
        """
        copies = readers if self._is_autocast else min(1, readers)
        return copies * self._width * self._model.hidden_size

    def _norms(self, block: Block) -> float:
        """Return the bytes that a block's norms keep for one token."""
        model = self._model
        stream = block.stream_norms * model.hidden_size
        heads = (model.heads + model.kv_heads) * model.head_size if block.has_head_norms else 0
        if not self._sizes.has_fused_norms:  # it keeps the normed values too, in fp32
            return 2 * 4 * (stream + heads)
        if self._on_gpu:
            return self._stream_width * stream + self._width * heads
        return (1 if self._width == 4 else 2) * 4 * (stream + heads)

    def _attention(self, block: Block) -> float:
        """Return the bytes that a block's attention keeps for one token."""
        model = self._model
        length = self._config.data.seq_len
        head_size = self._sizes.latent_head_size or model.head_size
        queries = model.heads * head_size
        keys = queries  # which a kernel that takes a mask needs repeated for each query head
        if self._recomputes_attention:
            scores = 0
            keys = model.kv_heads * head_size
        elif self._attention_kernel == "eager":  # in 16 bits, the scores are also kept in fp32
            scores = length * model.heads * (3 if self._width == 2 else 1)
        elif self._attention_kernel in KERNELS and self._on_gpu and self._width == 2:
            scores = 0
            keys = model.kv_heads * head_size
        else:  # the mask
            scores = length
        parts = self._workload.batching.parts
        if parts > 1:  # the output is kept by heads, and again by positions
            scores = queries + (scores * parts if self._on_gpu else 0)
        # All but the output projection read the stream. Our own model casts it once for them.
        readers = min(block.learning_attention, 1 if self._sizes.is_ours else 3)
        return self._inputs(readers) + self._width * (2 * queries + 2 * keys + scores)

    def _delta_net(self, heads: Heads) -> float:
        """Return the bytes that a gated delta net keeps for one token, on a fused kernel."""
        mixed, values = sum(heads.widths), heads.widths[2]
        # Both sides of the convolution; the residuals; both sides of the norm, and its gate.
        return self._width * (self._model.hidden_size + 2 * mixed + 4 * values)

    def _masks(self) -> int:
        """Return the bytes for one token of eager attention's masks, which all blocks share."""
        if self._attention_kernel != "eager":
            return 0
        return self._sizes.mask_kinds * self._stream_width * self._config.data.seq_len

    @property
    def _attention_kernel(self) -> str:
        asked = self._model.attention
        if asked == "auto" and self._sizes.suits_native_sinks and not self._on_gpu:
            return NATIVE
        return self._sizes.attention if asked == "auto" else asked

    @property
    def _recomputes_attention(self) -> bool:
        is_chosen = self._model.attention == "auto" and self._attention_kernel == "eager"
        return is_chosen and self._sizes.can_recompute_attention

    def _mlps(self, block: Block) -> float:
        """Return the bytes that a block keeps for one token, behind its attention."""
        routed = self._routed_mlp(block) if block.experts.total else 0
        return routed + self._mlp(block.mlp_weights, block.learning_mlp)

    def _mlp(self, weights: int, learning: int) -> float:
        """Return the bytes that a dense MLP of so many weights keeps for one token."""
        inner = weights / (3 * self._model.hidden_size)
        # The gate, its activation and the up projection; and for a learning matrix, its input.
        return self._width * inner * (4 if learning else 3) + self._inputs(min(2, learning))

    def _routed_mlp(self, block: Block) -> float:
        """Return the bytes that an MoE layer keeps for one token."""
        model = self._model
        moe = model.moe
        width = self._width
        kept: float = width * (model.hidden_size + 2 * self._slots * moe.expert_size)
        kept += self._mlp(block.shared_weights, block.learning_shared)
        kept += 3 * 4 * moe.experts + 3 * 8 * self._slots  # the router's scores, and its choices
        if block.trains_router and width == 2:  # its input. Our own works in fp32
            kept += (4 if self._sizes.is_ours else 2) * model.hidden_size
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
        model = self._model
        connections = model.connections
        if connections.kind == "layers":  # the sources, their norms, and any projections
            for_a_source = 2 * 4 * model.hidden_size
            if connections.mixing == "head":
                heads = model.heads + 2 * model.kv_heads
                for_a_source += self._width * heads * model.head_size
            return 0, (model.layers + 1) / 2 * for_a_source
        return self._sizes.extra_activations

    # What passes meanwhile.

    def _in_loss(self) -> float:
        """Return the bytes of the last hidden states, the logits and the output's gradient."""
        sizes = self._sizes
        logits = sizes.vocabulary * self._tokens
        # The last norm's input and output, the output's gradient, and their 16-bit copies.
        hidden = 4 * 4 * self._tokens * self._model.hidden_size
        gradient = 4 * sizes.output.trained
        # An MTP head's loss keeps its own gradients, and its states in 16 bits.
        of_a_head = gradient + (4 + 2) * self._tokens * self._model.hidden_size
        held = hidden + gradient + self._model.mtp * of_a_head
        if sizes.holds_whole_logits:
            return held + 3 * 4 * logits
        chunk = self._width * min(CHUNK_LOGITS_GPU, logits) if self._on_gpu else 0
        cast = 2 * sizes.output.wide if self._is_autocast else 0
        return held + max(chunk + cast, gradient)  # in backward, a scaled copy of the gradient

    def _in_backward(self, block: Block) -> float:
        """Return the bytes of the largest temporaries in a block's backward pass."""
        model = self._model
        scores = 0.0
        if self._attention_kernel == "eager":
            # The fp32 gradients on both sides of the softmax. Its 16-bit copy and the MLP are gone.
            # With sinks, forward has two further fp32 copies while it still has that one.
            width = 2 * 4 - (2 if self._width == 2 and not self._sizes.has_sinks else 0)
            if self._recomputes_attention:  # and what eager attention would have kept
                width += self._width * (3 if self._width == 2 else 1)
            for_a_token = width * self._config.data.seq_len * model.heads - self._mlps(block)
            scores = self._tokens * max(0, for_a_token)
        if not self._on_gpu:  # whose kernels work on one tile at a time
            return scores
        inner = max(block.mlp_weights, block.shared_weights) / (3 * model.hidden_size)
        mlp = self._width * 2 * self._tokens * inner
        return max(scores, mlp, self._in_experts(block))

    def _in_experts(self, block: Block) -> float:
        """Return the bytes of the expert op's temporaries, in its backward pass on a GPU.

        `auto` times the back ends, so it counts as `grouped`, which takes more.
        """
        if not block.stacks:
            return 0
        in_triton = self._config.train.expert_kernel == "triton"
        by_slot, of_weights = (self._in_triton if in_triton else self._in_grouped)(block)
        if self._is_autocast:  # both cast one stack at a time
            of_weights += 2 * max(stack.weights.wide for stack in block.stacks)
        of_weights += self._stream_width * block.factors[1]  # the adapters' B, scaled
        slots = self._tokens * self._slots
        return slots * by_slot + of_weights / self._config.train.expert_parallel

    def _in_triton(self, block: Block) -> tuple[float, float]:
        """Return the bytes for each slot, and those that go with the layer's weights."""
        model = self._model
        # The inputs' gradient and, for weights that learn, the inputs and the outputs' gradient.
        hidden = model.hidden_size * (3 if block.experts.trained else 1)
        by_slot = self._width * (hidden + 3 * model.moe.expert_size)
        rank = max(1, self._config.train.lora.rank)
        padded = sum(block.factors) * math.ceil(rank / RANK_TILE) * RANK_TILE / rank
        return by_slot, (self._width + 4) * padded  # the adapters, and their gradients

    def _in_grouped(self, block: Block) -> tuple[float, float]:
        """Return the same for the grouped back end, whose every matmul is masked into a copy."""
        model = self._model
        width = self._width
        has_adapters = any(block.factors)
        hidden = model.hidden_size * (5 if has_adapters else 4 if block.experts.trained else 3)
        by_slot = width * (hidden + 6 * model.moe.expert_size)
        # The adapters, their gradients, and those masked. A trained stack's is masked and added.
        of_weights: float = 3 * width * sum(block.factors)
        of_weights += (width + 2 * self._stream_width) * max(
            s.weights.trained for s in block.stacks
        )
        if encoded := [stack.weights.total for stack in block.stacks if stack.is_encoded]:
            # A part is decoded through fp32, and the parts' products are summed in fp32.
            of_weights += (3 * 4 + width) * max(encoded) / DECODED_PARTS
            by_slot += 3 * (4 - width) * model.hidden_size
        return by_slot, of_weights
