"""From the source that a run opens to the empty model that it trains, and its first values.

The source is None for a run from scratch. A run is continued if it resumes or forks: its source
is then a checkpoint of the same model, to which nothing is added.
"""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.fields import Component
from moe_train.config.schema import Config
from moe_train.config.seams import OBJECTIVES
from moe_train.data.modality import modality_of
from moe_train.data.store import Store
from moe_train.data.tokenizer import boundary_ids, keep_own_start, named_tokenizer, vocabulary_size
from moe_train.errors import UserError
from moe_train.files import anchored
from moe_train.loading.architecture import architecture_backbone
from moe_train.loading.inherited_adapters import continues_adapters, refuse_lost_tuning
from moe_train.loading.mtp_heads import with_heads
from moe_train.loading.new_tokens import find_new_tokens, tokens_to_train
from moe_train.loading.opening import open_pretrained, open_run
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import rows_at
from moe_train.loading.transforms import Recipe, transformed_model
from moe_train.loading.untrained import Untrained
from moe_train.loading.upcycling import Upcycled, upcycles
from moe_train.loading.views import Merged, Reconfigured, extension_view, with_vocabulary_of
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import backbone_config, for_training, warn_of_jitter
from moe_train.models.finetune.lora import find_adapters
from moe_train.models.finetune.token_rows import ROWS, TOKENS, is_rows, token_matrices
from moe_train.models.held_weights import encodings
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.initial_weights import plain_name
from moe_train.models.moe.experts import INITIAL, is_adapter_tensor
from moe_train.models.moe.selected import SELECTED, SelectedExperts, is_selected
from moe_train.models.mtp.heads import head_counts, is_of_heads, set_head_counts
from moe_train.models.rope import longest_sequence
from moe_train.objectives.comparing import Comparing
from moe_train.records import LazyTensor
from moe_train_kernels.encoder import NAMED_FORMATS

logger = logging.getLogger(__name__)

_OF_AN_OBJECTIVE = "model.embed_mask.", "model.embed_noise."


class TrainableModel(NamedTuple):
    model: PreTrainedModel  # empty, with its adapters, and frozen where it is not trained
    weights: ModelSource  # has a tensor for each of the model's, or leaves that to the seed


def run_tokenizer(
    source: ModelSource | None, config: Config, is_continued: bool = False
) -> PreTrainedTokenizerBase | None:
    """Return the run's tokenizer, or None if the data is to give one."""
    if source is None or not config.inherits_model:
        return named_tokenizer(config.data.tokenizer)
    if is_continued:
        return source.tokenizer()
    if not _names_another_tokenizer(source, config):
        try:
            return source.tokenizer()
        except UserError as error:
            raise UserError(f"without data.tokenizer, the model's own is used: {error}") from error
    tokenizer = named_tokenizer(config.data.tokenizer)
    if tokenizer is None:
        raise UserError(
            "data.tokenizer=bpe would give the pretrained embedding a new vocabulary; leave it out"
        )
    keep_own_start(tokenizer)
    return tokenizer


def _names_another_tokenizer(source: ModelSource, config: Config) -> bool:
    given = config.data.tokenizer
    if source.checkpoint is None:
        return anchored(given) != source.name
    # A pretrained model's name is the key's default, which leaves the tokenizer to the parent.
    parent = source.checkpoint.config()
    unchanged = {parent.data.tokenizer, parent.model.pretrained}
    return config.data.is_given("tokenizer") and unchanged.isdisjoint((given, anchored(given)))


def longest_run_sequence(source: ModelSource | None, config: Config) -> int | None:
    """Return the most tokens that the model takes, unless it is built for the run's length."""
    return longest_sequence(source.config) if source and config.model.outside_origin else None


def trainable_model(
    source: ModelSource | None,
    config: Config,
    tokenizer: PreTrainedTokenizerBase | None,
    stores: Collection[Store] = (),
    is_continued: bool = False,
) -> TrainableModel:
    """Return the empty model that a run trains, and the source to fill it from.

    Args:
        tokenizer: None for a model that is only counted. No weight is then read.
        stores: the training data, in which tokens that the model never learnt are looked for.
    """
    if is_continued:
        assert source is not None
        weights: ModelSource = Reconfigured(source, _run_backbone(source, config, tokenizer))
        recipe = dataclasses.replace(Recipe.as_stored(weights, config), lora=config.train.lora)
    else:
        weights = starting_weights(source, config, tokenizer)
        recipe = _new_recipe(source, weights, config, tokenizer, stores)
        if stores and source and source.lora.rank:
            fate = "trained further" if weights.lora.rank else "merged into its weights"
            logger.info("the adapters of %s are %s", source.name, fate)
    try:
        model = transformed_model(recipe)
    except UserError:
        raise
    except ValueError as error:  # such as an attention kernel that the family lacks
        raise UserError(f"transformers cannot build the model: {error}") from error
    if not is_continued:
        weights = FirstValues(weights, model, config)
    return TrainableModel(model, weights)


def starting_weights(
    source: ModelSource | None, config: Config, tokenizer: PreTrainedTokenizerBase | None
) -> ModelSource:
    """Return the source as a new run takes it: merged, upcycled, extended or grown, as needed."""
    if source is None:
        return with_heads(Untrained(_new_backbone(config, tokenizer), config.run.seed), config)
    if source.files and (view := extension_view(config)):
        source = view(source, config)
    elif upcycles(source, config):
        source = Upcycled(Merged(source), config)
    elif source.added:
        keeps_adapters = continues_adapters(source, config)
        source = Merged(source, keeps_adapters, _matrices_with_rows(source, config))
    backbone = _run_backbone(source, config, tokenizer)
    if tokenizer is not None and architecture_of(backbone).learns_new_tokens:
        grow_vocabulary(backbone, vocabulary_size(tokenizer))
    return with_heads(Reconfigured(source, backbone), config)


def reopen_start(config: Config, tokenizer: PreTrainedTokenizerBase) -> ModelSource:
    """Open the model that a fine-tune starts from, with a row for each of the run's tokens."""
    model = config.model
    if config.run.init_from:
        source: ModelSource = open_run(config.run.init_from, model.trust_remote_code)
    else:
        source = open_pretrained(model.model_copy(update={"dtype": None}))
    return with_vocabulary_of(source, tokenizer)


def _run_backbone(
    source: ModelSource, config: Config, tokenizer: PreTrainedTokenizerBase | None
) -> PreTrainedConfig:
    """Return a new config for the run's model. One of our own follows the run's settings."""
    if config.model.outside_origin:
        return for_training(source.config, config)
    assert source.checkpoint is not None
    padding = source.checkpoint.manifest.backbone["vocab_multiple"]
    backbone = _new_backbone(config, tokenizer or source.tokenizer(), vocab_multiple=padding)
    set_head_counts(backbone, head_counts(source.config))
    return backbone


def _new_backbone(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, **changes: Any
) -> PreTrainedConfig:
    size = config.data.vocab_size if tokenizer is None else vocabulary_size(tokenizer)
    if config.model.architecture:
        ids = () if tokenizer is None else boundary_ids(tokenizer)
        return architecture_backbone(config, size, *ids)
    if tokenizer is None:
        return backbone_config(config, size, **changes)
    bos, eos = boundary_ids(tokenizer)
    changes |= modality_of(config.data, tokenizer).backbone_settings(tokenizer)
    return backbone_config(config, size, bos_token_id=bos, eos_token_id=eos, **changes)


def _matrices_with_rows(source: ModelSource, config: Config) -> list[str]:
    """Return the frozen embedding and output matrix, if tokens' rows may train beside them."""
    if not (config.train.lora.train_tokens and architecture_of(source.config).learns_new_tokens):
        return []
    components: tuple[Component, ...] = "embedding", "output"
    matrices = zip(token_matrices(source.outline), components, strict=False)
    return [name for name, component in matrices if not config.train.trains_in_full(component)]


def _new_recipe(
    source: ModelSource | None,
    weights: ModelSource,
    config: Config,
    tokenizer: PreTrainedTokenizerBase | None,
    stores: Collection[Store],
) -> Recipe:
    """Return the recipe of a new run, which may add adapters and token rows to its weights'."""
    matrices = _matrices_with_rows(weights, config) if source else []
    tokens = set(weights.trained_tokens())
    if source and tokenizer is not None and architecture_of(weights.config).learns_new_tokens:
        is_replaced = _names_another_tokenizer(source, config) and source.has_tokenizer()
        known = source.tokenizer() if is_replaced else None
        new = find_new_tokens(config, source.config, tokenizer, known)
        if matrices:
            stored = [source.decoded(name) for name in matrices]
            tokens |= tokens_to_train(stored, new, tokens, tokenizer, stores, config.data.seq_len)
    objective = OBJECTIVES.load(config.objective.name)
    compares = issubclass(objective, Comparing)
    rewinds = compares and objective.rewinds_adapters(config, weights.config)
    return Recipe(
        source=weights,
        training=config,
        dtype=torch.float32,
        tokenizer=lambda: tokenizer,
        lora=config.train.lora,
        adapted=_continued_factors(weights, config) if weights.lora.rank else None,
        tokens=tokens,
        token_matrices=matrices,
        keeps_initial_factors=rewinds and bool(weights.added),
        quantize=config.model.quantize,
    )


def _continued_factors(weights: ModelSource, config: Config) -> set[str]:
    """Return the factors that the weights have, and those of their heads, which peft's lack."""
    if not config.model.mtp:
        return set(weights.added)
    adapters = find_adapters(weights.outline, config.train.lora)
    return {*weights.added, *(each.a for each in adapters.values() if is_of_heads(each.a))}


class FirstValues(SourceView):
    """A new run's starting weights, with an answer for each tensor that the run has added."""

    def __init__(self, base: ModelSource, model: PreTrainedModel, config: Config) -> None:
        """Note what the empty model has, before an engine lays it out."""
        super().__init__(base)
        self._config = config
        self._tokens = {
            name: buffer.clone() for name, buffer in model.named_buffers() if name.endswith(TOKENS)
        }
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._encodings = {plain_name(name): own for name, own in encodings(model).items()}
        self._selected = {
            f"{path}.{name}": module.among
            for path, module in model.named_modules()
            if isinstance(module, SelectedExperts)
            for name, _ in module.named_parameters()
        }
        parent = base.checkpoint.config() if base.checkpoint else config
        self._has_new_objective = parent.objective.model_kind != config.objective.model_kind

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        name = name.removesuffix(INITIAL) if is_adapter_tensor(name) else name
        if name in self._tokens:
            return self._tokens[name]
        if is_rows(name):
            return self._token_rows(name)
        if name in self._selected:
            return self._selected_rows(name)
        if is_adapter_tensor(name) or is_selected(name):
            return self.base.tensor(name) if name in self.added else None
        return None if self._is_new(name) else self.base.tensor(name)

    def leaves_alone(self, name: str) -> bool:
        is_added = is_adapter_tensor(name) or is_selected(name) or is_rows(name)
        return not (is_added or name in self._tokens or self._is_new(name))

    def _is_new(self, name: str) -> bool:
        """Return whether a tensor of the plain model is left to the seed."""
        if ".routing.state." in name:
            return self.checkpoint is None  # only a run has controllers
        return name.startswith(_OF_AN_OBJECTIVE) and self._has_new_objective

    def _selected_rows(self, name: str) -> Tensor | None:
        """Return selected experts' rows of their stack, unless that follows from the seed."""
        stack = name.replace(f".{SELECTED}.", ".")
        if self.base.tensor(stack) is None:
            return None
        return rows_at(self.base.decoded(stack), self._selected[name])

    def _token_rows(self, name: str) -> Tensor:
        """Return the rows that earlier training has added, and zeros for the other tokens."""
        tokens = self._tokens[name.removesuffix(ROWS) + TOKENS]
        rows = torch.zeros(self._shapes[name])
        if name in self.added:
            places = torch.searchsorted(tokens, torch.tensor(self.base.trained_tokens()))
            rows[places] = self.base.read(name)
        return rows

    def check(self) -> None:
        self.base.check()
        if self.files:
            warn_of_jitter(self.files.config)
        if self._config.is_fine_tune:
            formats = {name: encoding.format for name, encoding in self._encodings.items()}
            refuse_lost_tuning(self.base, formats)
        if self._config.model.quantize:
            self._report_quantizing(self._config.model.quantize)

    def _report_quantizing(self, quantize: str) -> None:
        """Say what `model.quantize` does to the weights that are quantised already."""
        format = NAMED_FORMATS[quantize]
        pairs = [(self.base.encoding(name), held) for name, held in self._encodings.items()]
        kept = sum(stored == held and held.format != format for stored, held in pairs)
        rounded = sum(stored not in (None, held) for stored, held in pairs)
        if kept:
            message = "model.quantize=%s leaves %d weights of %s as they are: none is wider"
            logger.info(message, quantize, kept, self.name)
        if rounded:
            message = (
                "model.quantize=%s rounds %d weights of %s a second time, from 8 bits to 4; leave "
                "it out to train on them as they are"
            )
            logger.warning(message, quantize, rounded, self.name)
