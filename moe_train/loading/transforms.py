"""The transforms that turn a plain, empty model into the one that is trained or used.

A new one is a function here and a line in `TRANSFORMS`. It then holds for training, `eval`,
`generate` and teachers. A plain, merged model and a user's own model get none of them.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.loading.source import ModelSource
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import cast_parameters, checkpoint_activations
from moe_train.models.components import HIDDEN, dissect
from moe_train.models.finetune.frozen_weights import choose_trained, set_experts_apart
from moe_train.models.finetune.lora import add_adapters, add_initial_factors
from moe_train.models.finetune.narrow_weights import narrow, narrowable, read_by_the_family
from moe_train.models.finetune.token_rows import add_token_rows, row_names, token_matrices
from moe_train.models.hf.delta_net import fuse_delta_nets
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.initial_weights import plain_name
from moe_train.models.moe.experts import INITIAL
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.moe.selected import is_selected
from moe_train.records import DTYPES
from moe_train_kernels.encoder import NAMED_FORMATS
from moe_train_kernels.formats import Encoding


@dataclass(frozen=True)
class Recipe:
    """Says what to make of a source's model."""

    source: ModelSource
    training: Config | None  # of the run that trains it. Without one, it only runs forward
    dtype: torch.dtype  # that it computes in, unless an autocast or an engine says otherwise
    tokenizer: Callable[[], PreTrainedTokenizerBase]
    lora: LoraConfig
    adapted: Container[str] | None  # the factors that it has, unless it has all that `lora` names
    tokens: Collection[int]  # that have rows of their own
    token_matrices: Collection[str]  # beside which those rows are
    keeps_initial_factors: bool
    quantize: str | None = None  # what a new run rounds its frozen matrices to, if they are wider

    @classmethod
    def as_stored(
        cls, source: ModelSource, training: Config | None = None, dtype: torch.dtype = torch.float32
    ) -> "Recipe":
        """Return the recipe for a model that has a place for each of the source's tensors."""
        tokens = source.trained_tokens()
        matrices = token_matrices(source.outline) if tokens else []
        return cls(
            source=source,
            training=training,
            dtype=dtype,
            tokenizer=source.tokenizer,
            lora=source.lora,
            adapted=source.added,
            tokens=tokens,
            token_matrices=[name for name in matrices if row_names(name)[0] in source.added],
            keeps_initial_factors=any(name.endswith(INITIAL) for name in source.added),
        )


def transformed_model(recipe: Recipe) -> PreTrainedModel:
    """Return the model that a recipe describes, still without memory."""
    model = recipe.source.skeleton()
    for transform in TRANSFORMS:
        transform(model, recipe)
    return model


def _checkpoint_activations(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.training and recipe.training.train.activation_checkpointing:
        checkpoint_activations(model)


def _adopt_experts(model: PreTrainedModel, recipe: Recipe) -> None:
    """Put the experts on our op, unless the run has taken the model for a dense one."""
    config = recipe.training
    is_dense = not config.model.moe.experts if config else recipe.source.is_taken_for_dense
    if not is_dense:
        adopt_layers(model)
    if config and config.train.expert_parallel > 1:
        for layer in moe_layers(model):
            if reason := layer.stack.why_unspread:
                raise UserError(
                    f"train.expert_parallel cannot apply to {type(model).__name__}, whose experts "
                    f"{reason}"
                )


def _add_adapters(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.lora.rank:
        add_adapters(model, recipe.lora, recipe.adapted)


def _choose_trained(model: PreTrainedModel, recipe: Recipe) -> None:
    """Set any selected experts apart, and freeze what the run does not train."""
    source = recipe.source
    if recipe.training:
        choose_trained(model, recipe.training)
        return
    if source.checkpoint and any(map(is_selected, source.added)):
        set_experts_apart(model, source.checkpoint.config().train)
    model.requires_grad_(False)


def _fuse_norms(model: PreTrainedModel, recipe: Recipe) -> None:
    fuse_norms(model)


def _fuse_delta_nets(model: PreTrainedModel, recipe: Recipe) -> None:
    fuse_delta_nets(model)


def _narrow_frozen_weights(model: PreTrainedModel, recipe: Recipe) -> None:
    """Hold each frozen matrix as it is stored, or in the format that the run quantises it to."""
    components = dissect(model).components
    must_be_numbers = read_by_the_family(model)
    forms: dict[str, torch.dtype | Encoding] = {}
    for name, weight in narrowable(model).items():
        if weight.requires_grad:
            continue
        encoding = recipe.source.encoding(plain_name(name))
        if recipe.quantize and components[name] in HIDDEN and weight not in must_be_numbers:
            forms[name] = _quantized(name, weight.shape, encoding, recipe.quantize)
        elif encoding and weight not in must_be_numbers:
            forms[name] = encoding
        else:
            stored = recipe.source.stored_dtype(plain_name(name))
            exact = DTYPES[encoding.format.rounding] if encoding else stored
            if exact.itemsize < recipe.dtype.itemsize:
                forms[name] = exact
    if recipe.quantize and not any(isinstance(form, Encoding) for form in forms.values()):
        raise UserError(
            "model.quantize finds no frozen matrix to quantise; set train.lora.rank, and do not "
            "unfreeze them all"
        )
    narrow(model, forms, stream_dtype=None if recipe.training else recipe.dtype)


def _quantized(name: str, shape: torch.Size, stored: Encoding | None, quantize: str) -> Encoding:
    """Return a weight's encoding under `model.quantize`. It stays as stored if that is as small."""
    format = NAMED_FORMATS[quantize]
    if stored and stored.format.per_byte >= format.per_byte:
        return stored
    if format.group and shape[-1] % format.group:
        raise UserError(
            f"model.quantize={quantize} needs widths that divide by {format.group}, but {name} is "
            f"{list(shape)}; use int8"
        )
    return Encoding(format, shape[-1])


def _add_token_rows(model: PreTrainedModel, recipe: Recipe) -> None:
    add_token_rows(model, recipe.tokens, recipe.token_matrices)


def _add_initial_factors(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.keeps_initial_factors:
        add_initial_factors(model)


def _cast(model: PreTrainedModel, recipe: Recipe) -> None:
    if recipe.dtype != torch.float32:
        cast_parameters(model, recipe.dtype)


def _equip(model: PreTrainedModel, recipe: Recipe) -> None:
    architecture_of(model.config).equip(model, recipe.tokenizer)


def _set_mode(model: PreTrainedModel, recipe: Recipe) -> None:
    model.train(recipe.training is not None)
    if recipe.training is None:
        model.requires_grad_(False)


# In order. Adapters go on the experts that have been adopted, only a frozen weight is narrowed, and
# token rows go on the modules that narrowing leaves.
TRANSFORMS: tuple[Callable[[PreTrainedModel, Recipe], None], ...] = (
    _checkpoint_activations,
    _adopt_experts,
    _add_adapters,
    _choose_trained,
    _fuse_norms,
    _fuse_delta_nets,
    _narrow_frozen_weights,
    _add_token_rows,
    _add_initial_factors,
    _cast,
    _equip,
    _set_mode,
)
