"""Where a run's model comes from: its seed, or another run's checkpoint."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.original import link_original
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import Precision
from moe_train.config.loader import FixedSettings
from moe_train.config.model import OF_THE_RUN
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.data.modality import modality_of
from moe_train.data.store import Store
from moe_train.data.tokenizer import (
    boundary_ids,
    keep_own_start,
    named_tokenizer,
    vocabulary_size,
)
from moe_train.errors import UserError, first_that_holds
from moe_train.files import anchored
from moe_train.loading.new_tokens import find_new_tokens, tokens_to_train
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import backbone_config, empty_model, for_training
from moe_train.models.finetune.frozen_weights import choose_trained
from moe_train.models.finetune.narrow_weights import narrow_frozen
from moe_train.models.finetune.token_rows import TOKENS, add_token_rows, is_rows
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.initial_weights import Source
from moe_train.models.moe.experts import is_factor
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.rope import longest_sequence
from moe_train.records import DTYPES, LazyTensor
from moe_train.training.setup.parent_adapters import continues_adapters, unmerged_reader

_INHERITED = ("model.", "data.tokenizer", "data.vocab_size")
_OF_AN_OBJECTIVE = ("model.embed_mask.", "model.embed_noise.")


class Origin:
    """A model from scratch."""

    continued: Checkpoint | None = None  # that a fork goes on from
    weights_from: Checkpoint | None = None  # that a new run takes the weights of

    def settings(self, config: Config) -> FixedSettings:
        """Those that it decides. The user's must agree."""
        return {}

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        """None if it has yet to be trained."""
        return named_tokenizer(config.data.tokenizer)

    def model(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        stores: Iterable[Store] = (),
        earlier: Checkpoint | None = None,
    ) -> PreTrainedModel:
        """Return it empty, with its adapters, and frozen where it is not trained.

        Args:
            stores: the training data, in which tokens that the model never learnt are looked for.
            earlier: the checkpoint that the run goes on from, whose tensors the model must have.
        """
        earlier = earlier or self._own_checkpoint()
        backbone = self._backbone(config)
        if backbone is None:
            backbone = _new_backbone(config, tokenizer, earlier or self.weights_from)
        new: set[int] = set()
        may_learn_tokens = (
            architecture_of(backbone).learns_new_tokens and config.is_fine_tune and not earlier
        )
        if tokenizer is not None and may_learn_tokens:
            new = find_new_tokens(config, backbone, tokenizer, self._replaced_tokenizer(config))
            grow_vocabulary(backbone, vocabulary_size(tokenizer))
        train, trusted = config.train, config.model.trust_remote_code
        try:
            model = empty_model(backbone, train.activation_checkpointing, trusted)
        except UserError:
            raise
        except ValueError as error:  # such as an attention kernel that the family lacks
            raise UserError(f"transformers cannot build the model: {error}") from error
        model.generation_config.update(**self._generation())
        if config.model.moe.experts:  # a run that took its model for dense goes on so
            adopt_layers(model)
        _check_experts(model, config)
        adapted = earlier or self._adapters_from(config)
        choose_trained(model, config, adapted.manifest.tensors if adapted else None)
        fuse_norms(model)
        narrow_frozen(model, _frozen_dtype(config, backbone), config.model.quantize)
        if earlier:
            add_token_rows(model, _stored_tokens(earlier))
        elif tokenizer is not None and may_learn_tokens and train.lora.train_tokens:
            new.update(_stored_tokens(self.weights_from) if self.weights_from else ())
            read = partial(self._matrix, config)
            add_token_rows(model, tokens_to_train(model, read, new, tokenizer, stores, config))
        architecture_of(backbone).equip(model, lambda: tokenizer)
        return model

    def weights(self, config: Config) -> Source:
        """Checks that they are all there."""
        return lambda _: None

    def dtype(self) -> Precision | None:
        """For `model.dtype`, where no checkpoint has settled it."""
        return None

    def longest_sequence(self, config: Config) -> int | None:
        """Return the most tokens that the model takes, unless it is built for the run's length."""
        backbone = self._backbone(config)
        return longest_sequence(backbone) if backbone else None

    def keep_original(self, folder: Path) -> None:
        """Make the folder, if an export will need anything from a pretrained model's files."""

    def _backbone(self, config: Config) -> PreTrainedConfig | None:
        """None if the config and the tokenizer are to decide it."""
        return None

    def _generation(self) -> dict[str, Any]:
        return {}

    def _own_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint of this very run, or of a fork's parent, if it comes from one."""
        return None

    def _adapters_from(self, config: Config) -> Checkpoint | None:
        """Return the checkpoint of another run whose adapters this one trains further, if any."""
        return None

    def _replaced_tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        """Return the tokenizer that the weights were trained with, if the run has another."""
        return None

    def _matrix(self, config: Config, name: str) -> Tensor | LazyTensor:
        """Return the embedding or the output matrix that a fine-tune starts with."""
        matrix = self.weights(config)(name)
        assert matrix is not None
        return matrix


class FromCheckpoint(Origin):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config()

    def settings(self, config: Config) -> FixedSettings:
        given, theirs = config.model.pretrained, self._checkpoint.config().model.pretrained
        if given and config.run.init_from and theirs not in (given, anchored(given)):
            raise UserError("model.pretrained and run.init_from each give the weights; keep one")
        # As given, these may be relative paths. A resume compares them later, made absolute.
        paths = "model.pretrained", "data.tokenizer", "model.connections.encoder"
        left_to_user = [*OF_THE_RUN, *(paths if config.model.pretrained else ())]
        if theirs and config.run.init_from and config.data.is_given("tokenizer"):
            left_to_user.append("data.tokenizer")  # which may have tokens added
        # A resume keeps what upcycling with LoRA chose to unfreeze.
        derived = given and config.train.lora.rank and not config.train.is_given("unfreeze")
        inherited = (
            (*_INHERITED, "train.unfreeze") if derived and not config.run.init_from else _INHERITED
        )
        return {
            key: (value, f"the checkpoint {self._checkpoint.folder}")
            for key, value in flatten(self._config.model_dump(mode="json")).items()
            if key.startswith(inherited) and key not in left_to_user
        }

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase:
        return self._checkpoint.tokenizer(config.model.trust_remote_code)

    def weights(self, config: Config) -> Source:
        read = self._checkpoint.reader(config.model.trust_remote_code)
        is_same_kind = config.objective.model_kind == self._config.objective.model_kind
        anew = () if is_same_kind else _OF_AN_OBJECTIVE
        if self._adapters_from(config):
            read = unmerged_reader(self._checkpoint, config.model.trust_remote_code)
            return lambda name: None if name.startswith(anew) or is_rows(name) else read(name)
        return lambda name: None if name.startswith(anew) or is_factor(name) else read(name)

    def keep_original(self, folder: Path) -> None:
        if original := self._checkpoint.original:
            link_original(original.folder, folder)

    def _backbone(self, config: Config) -> PreTrainedConfig | None:
        if not config.model.pretrained:
            return None
        return for_training(self._checkpoint.backbone(config.model.trust_remote_code), config)

    def _generation(self) -> dict[str, Any]:
        return self._checkpoint.manifest.generation

    def _own_checkpoint(self) -> Checkpoint | None:
        return None if self.weights_from else self._checkpoint


class InitFrom(FromCheckpoint):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._config, self.weights_from = self._config.at(checkpoint.manifest.step), checkpoint

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase:
        if not self._names_another_tokenizer(config):
            return super().tokenizer(config)
        return tokenizer_for_trained(config.data.tokenizer)

    def _replaced_tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        return super().tokenizer(config) if self._names_another_tokenizer(config) else None

    def _adapters_from(self, config: Config) -> Checkpoint | None:
        return self._checkpoint if continues_adapters(config, self._checkpoint) else None

    def _names_another_tokenizer(self, config: Config) -> bool:
        """The pretrained model's name is the key's default, which leaves it to the parent."""
        given, parent = config.data.tokenizer, self._config
        unchanged = {parent.data.tokenizer, parent.model.pretrained}
        return config.data.is_given("tokenizer") and unchanged.isdisjoint((given, anchored(given)))


class ForkFrom(FromCheckpoint):
    def __init__(self, checkpoint: Checkpoint) -> None:
        if "averaged" in checkpoint.manifest.state:
            raise UserError(
                f"{checkpoint.folder} is an average, and has no optimizer state; start from it "
                "with run.init_from"
            )
        super().__init__(checkpoint)
        self.continued = checkpoint


def tokenizer_for_trained(name: str) -> PreTrainedTokenizerBase:
    """Return the one that `data.tokenizer` names in place of a trained model's own."""
    if (tokenizer := named_tokenizer(name)) is None:
        raise UserError(
            "data.tokenizer=bpe would give the pretrained embedding a new vocabulary; leave it out"
        )
    keep_own_start(tokenizer)
    return tokenizer


def _stored_tokens(checkpoint: Checkpoint) -> list[int]:
    for key in checkpoint.manifest.tensors:
        if key.endswith(f".{TOKENS}"):
            return checkpoint.unmerged(key.removeprefix("model/")).long().tolist()
    return []


def _check_experts(model: PreTrainedModel, config: Config) -> None:
    stacks, train = [layer.stack for layer in moe_layers(model)], config.train
    unspread = next(filter(None, (stack.why_unspread for stack in stacks)), None)
    name = type(model).__name__
    faults = {
        f"train.expert_parallel cannot apply to {name}, whose experts {unspread}": (
            unspread and train.expert_parallel > 1
        ),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)


def _frozen_dtype(config: Config, backbone: PreTrainedConfig) -> torch.dtype:
    """One that rounds none of them: training or upcycling may have changed the stored values."""
    is_as_stored = not config.run.init_from and not architecture_of(backbone).is_ours
    return DTYPES[(is_as_stored and config.model.dtype) or "fp32"]


def _new_backbone(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, source: Checkpoint | None
) -> PreTrainedConfig:
    """If its weights come from a checkpoint, its vocabulary is padded as that one's is."""
    kept = {"vocab_multiple": source.manifest.backbone.get("vocab_multiple", 1)} if source else {}
    if tokenizer is None:
        return backbone_config(config, config.data.vocab_size, **kept)
    start, end = boundary_ids(tokenizer)
    inputs = modality_of(config.data, tokenizer).backbone_settings(tokenizer)
    size = vocabulary_size(tokenizer)
    return backbone_config(config, size, bos_token_id=start, eos_token_id=end, **inputs, **kept)
