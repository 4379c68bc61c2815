"""Measures an empty model for the memory model."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.config.fields import Component
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import attention_in_use, misfit, suits_native_sinks
from moe_train.models.components import all_blocks, dissect
from moe_train.models.finetune.narrow_weights import suppliable
from moe_train.models.held_weights import weight_shapes
from moe_train.models.hf.delta_net import fused_delta_nets, heads_of
from moe_train.models.hf.recomputed_attention import can_recompute_attention
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.experts import is_adapter_tensor
from moe_train.models.readout import logit_scale
from moe_train.models.transformer.fused import FusedRMSNorm
from moe_train_kernels.delta_rule import Heads


class Weights(NamedTuple):
    """The size of a set of parameters. Counts are of weights, of which a byte may hold several."""

    total: int
    trained: int
    narrow: int  # frozen in fewer than 32 bits
    narrow_bytes: int

    def nbytes(self, width: int) -> int:
        """Return their bytes if each one that is not narrow takes `width`."""
        return width * self.wide + self.narrow_bytes

    @property
    def wide(self) -> int:
        return self.total - self.narrow


class Stack(NamedTuple):
    """One weight of all of a layer's routed experts."""

    weights: Weights
    is_encoded: bool


class Block(NamedTuple):
    """One transformer block. A matrix learns if it is trained or has an adapter."""

    whole: Weights
    frozen: Weights  # its frozen matrices and stacks
    experts: Weights  # its stacks, with their adapters and biases
    frozen_experts: Weights  # the stacks that offload takes from a GPU
    stacks: tuple[Stack, ...]
    factors: tuple[int, int]  # the weights of A, and of B, in the stacks' adapters
    shared_weights: int  # in the matrices of shared experts
    mlp_weights: int  # and in those of a dense MLP
    learning_attention: int  # how many of its matrices learn
    learning_shared: int
    learning_mlp: int
    trains_router: bool
    stream_norms: int  # that take the residual stream
    has_head_norms: bool  # of the queries and the keys
    delta_heads: Heads | None  # of a fused gated delta net, which stands in place of attention


class ModelSizes(NamedTuple):
    """What the memory model needs to know of a model. Counts are of weights."""

    whole: Weights
    experts: Weights  # all routed experts together
    frozen: Weights  # all frozen matrices and stacks
    frozen_experts: Weights
    blocks: tuple[Block, ...]
    outside_blocks: int
    embedding: Weights  # nothing, if it is also the output matrix
    output: Weights
    # Trained, and in a block or at either end. Any other may be for images, and get no gradient.
    surely_trained: int
    vocabulary: int
    latent_head_size: int  # of the queries and keys in latent attention, or else 0
    mask_kinds: int  # such as a causal one and a sliding one
    has_sinks: bool  # in its attention
    can_recompute_attention: bool
    suits_native_sinks: bool
    is_ours: bool
    has_fused_norms: bool
    holds_whole_logits: bool  # or else the loss takes them a chunk at a time
    attention: str  # the kernel that it would get in a 16-bit run on a GPU
    extra_activations: tuple[int, int]  # as its `Architecture` gives them

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Measure a model that no engine has sharded. It may be empty."""
        scale = _Scale(model)
        blocks = nn.ModuleList(all_blocks(model))
        embedding = model.get_input_embeddings().weight
        output = model.get_output_embeddings().weight
        architecture = architecture_of(model.config)
        text = model.config.get_text_config()
        whole = scale.weigh(model.parameters())
        frozen = scale.frozen_matrices(model.parameters())
        return cls(
            whole=whole,
            experts=scale.weigh(scale.of_experts),
            frozen=scale.weigh(frozen),
            frozen_experts=scale.weigh(scale.offloadable),
            blocks=tuple(map(scale.measure_block, blocks)),
            outside_blocks=whole.total - scale.weigh(blocks.parameters()).total,
            embedding=scale.weigh([] if embedding is output else [embedding]),
            output=scale.weigh([output]),
            surely_trained=scale.weigh([*blocks.parameters(), embedding, output]).trained,
            vocabulary=len(embedding),
            latent_head_size=first_size(text, "qk_head_dim", otherwise=0),
            mask_kinds=len(set(getattr(text, "layer_types", None) or [None])),
            can_recompute_attention=can_recompute_attention(model),
            suits_native_sinks=suits_native_sinks(model),
            has_sinks=any(name.endswith(".sinks") for name, _ in model.named_parameters()),
            is_ours=architecture.is_ours,
            has_fused_norms=any(isinstance(module, FusedRMSNorm) for module in model.modules()),
            holds_whole_logits=logit_scale(model) is None,
            attention=attention_in_use(model) if misfit(model) else "varlen",
            extra_activations=architecture.extra_activations(),
        )


class _Scale:
    """Sorts and weighs the parameters of one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        anatomy = dissect(model)
        named = dict(model.named_parameters())
        self._names = {parameter: name for name, parameter in named.items()}
        self._shapes = weight_shapes(model)
        self._components = {named[name]: kind for name, kind in anatomy.components.items()}
        self.of_experts = {named[name] for name in anatomy.stacks}
        self.offloadable = self.of_experts.intersection(named[name] for name in suppliable(model))

    def weigh(self, parameters: Iterable[Tensor]) -> Weights:
        counts = {parameter: math.prod(self._shapes[parameter]) for parameter in parameters}
        narrow = [parameter for parameter in counts if parameter.itemsize < 4]
        return Weights(
            total=sum(counts.values()),
            trained=sum(count for parameter, count in counts.items() if parameter.requires_grad),
            narrow=sum(counts[parameter] for parameter in narrow),
            narrow_bytes=sum(parameter.nbytes for parameter in narrow),
        )

    def frozen_matrices(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in self._matrices(parameters) if not each.requires_grad]

    def measure_block(self, block: nn.Module) -> Block:
        parameters = list(block.parameters())
        of_experts = [parameter for parameter in parameters if parameter in self.of_experts]
        frozen = self.frozen_matrices(parameters)
        stacks = [matrix for matrix in self._matrices(of_experts) if matrix.ndim == 3]
        dense = [parameter for parameter in parameters if parameter not in self.of_experts]
        matrices = [matrix for matrix in self._matrices(dense) if matrix.ndim == 2]
        # An adapter reads its matrix's input through A.
        readers = [each for each in [*matrices, *self._factors(dense, "A")] if each.requires_grad]
        inner = getattr(block, "mtp_block", nn.Module())  # an MTP head has norms around its block
        stream_norms = sum(map(self._is_norm, [*block.children(), *inner.children()]))
        norms = sum(map(self._is_norm, block.modules()))
        delta_nets = fused_delta_nets(block)
        return Block(
            whole=self.weigh(parameters),
            frozen=self.weigh(frozen),
            experts=self.weigh(of_experts),
            frozen_experts=self.weigh(self.offloadable.intersection(frozen)),
            stacks=tuple(
                Stack(self.weigh([stack]), not stack.is_floating_point()) for stack in stacks
            ),
            factors=(
                self.weigh(self._factors(of_experts, "A")).total,
                self.weigh(self._factors(of_experts, "B")).total,
            ),
            shared_weights=self.weigh(self._within("experts", matrices)).total,
            mlp_weights=self.weigh(self._within("mlp", matrices)).total,
            learning_attention=len(self._within("attention", readers)),
            learning_shared=len(self._within("experts", readers)),
            learning_mlp=len(self._within("mlp", readers)),
            trains_router=bool(self._within("router", readers)),
            stream_norms=stream_norms,
            has_head_norms=norms > stream_norms + len(delta_nets),
            delta_heads=heads_of(delta_nets[0]) if delta_nets else None,
        )

    def _matrices(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return the matrices and the stacks among them, without those of adapters."""
        matrices = (parameter for parameter in parameters if parameter.ndim > 1)
        return [matrix for matrix in matrices if not is_adapter_tensor(self._names[matrix])]

    def _factors(self, parameters: Iterable[Tensor], letter: str) -> list[Tensor]:
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        return [each for each in trained if f".lora_{letter}" in self._names[each]]

    def _within(self, component: Component, parameters: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in parameters if self._components[each] == component]

    def _is_norm(self, module: nn.Module) -> bool:
        return bool(self._within("norm", module.parameters(recurse=False)))
