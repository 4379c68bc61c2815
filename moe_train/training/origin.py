"""Where a run's model comes from: its seed, another run's checkpoint, or a pretrained model."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.catalog import open_trained, saved_steps
from moe_train.checkpoint.pretrained import Pretrained
from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.connections import GATED_FAMILIES, ConnectionsConfig
from moe_train.config.job import Inherited, Job
from moe_train.config.model import ModelConfig
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.data.events.schema import schema_in
from moe_train.data.tokenizer import (
    boundary_ids,
    is_bits,
    named_tokenizer,
    read_tokenizer,
    vocabulary_size,
)
from moe_train.errors import UserError
from moe_train.files import anchored, user_path
from moe_train.models.building import backbone_config, empty_model, for_training
from moe_train.models.freezing import choose_trained
from moe_train.models.gated_lm import GRAPH, Frozen, GraphRecord, load_encoder
from moe_train.models.initializing import Source
from moe_train.models.routed_layer import moe_layers
from moe_train.models.routed_lm import RoutedConfig
from moe_train.models.sentence_encoder import SentenceEncoder
from moe_train.models.sizes import sizes_of
from moe_train.models.stock_layer import attach_layers
from moe_train.models.upcycling import upcycled_backbone, upcycled_tensor, warn_of_a_changed_start

logger = logging.getLogger(__name__)

_INHERITED = ("model.", "data.tokenizer", "data.vocab_size")
_OF_AN_OBJECTIVE = ("model.embed_mask.", "model.embed_noise.")
_OWN = ("model.attention", "model.dropout", "model.trust_remote_code")


class Origin:
    """A model from scratch."""

    def settings(self, config: Config) -> Inherited:
        """Those that it decides. The user's must agree."""
        return {}

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        """None if it has yet to be trained."""
        return named_tokenizer(config.data.tokenizer)

    def model(self, config: Config, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedModel:
        """Empty, with its adapters, and frozen where it is not trained."""
        backbone = self._backbone(config, tokenizer)
        train, trusted = config.train, config.model.trust_remote_code
        try:
            model = empty_model(backbone, train.activation_checkpointing, trusted)
        except UserError:
            raise
        except ValueError as error:  # such as an attention kernel that the family lacks
            raise UserError(f"transformers cannot build the model: {error}") from error
        model.generation_config.update(**self._generation())
        choose_trained(model, config)
        load_encoder(model, tokenizer)
        return model

    def weights(self, config: Config) -> Source:
        """Checks that they are all there."""
        return lambda _: None

    def _backbone(
        self, config: Config, tokenizer: PreTrainedTokenizerBase | None
    ) -> PreTrainedConfig:
        if tokenizer is None:
            return backbone_config(config, config.data.vocab_size)
        start, end = boundary_ids(tokenizer)
        schema = schema_in(tokenizer)
        inputs = {"bits": is_bits(tokenizer), "events": schema.model_dump() if schema else None}
        return backbone_config(
            config, vocabulary_size(tokenizer), bos_token_id=start, eos_token_id=end, **inputs
        )

    def _generation(self) -> dict[str, Any]:
        return {}


class FromCheckpoint(Origin):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def settings(self, config: Config) -> Inherited:
        given, theirs = config.model.pretrained, self._checkpoint.config().model.pretrained
        if given and config.run.init_from and theirs not in (given, anchored(given)):
            raise UserError("model.pretrained and run.init_from each give the weights; keep one")
        # As given, these may be relative paths. A resume compares them later, made absolute.
        own = (
            (*_OWN, "model.pretrained", "data.tokenizer", "model.connections.encoder")
            if config.model.pretrained
            else _OWN
        )
        return {
            key: (value, f"the checkpoint {self._checkpoint.folder}")
            for key, value in flatten(self._checkpoint.config().model_dump(mode="json")).items()
            if key.startswith(_INHERITED) and key not in own
        }

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase:
        return self._checkpoint.tokenizer(config.model.trust_remote_code)

    def weights(self, config: Config) -> Source:
        read = self._checkpoint.reader(config.model.trust_remote_code)
        if config.objective.name == self._checkpoint.config().objective.name:
            return read
        return lambda name: None if name.startswith(_OF_AN_OBJECTIVE) else read(name)

    def _backbone(
        self, config: Config, tokenizer: PreTrainedTokenizerBase | None
    ) -> PreTrainedConfig:
        if not config.model.pretrained:
            return super()._backbone(config, tokenizer)
        return for_training(self._checkpoint.backbone(config.model.trust_remote_code), config)

    def _generation(self) -> dict[str, Any]:
        return self._checkpoint.manifest.generation


class FromPretrained(Origin):
    def __init__(self, model: ModelConfig) -> None:
        self._files = Pretrained(str(model.pretrained), model.revision, model.trust_remote_code)
        if isinstance(self._files.config, RoutedConfig):
            raise UserError(
                f"{model.pretrained} is an export that has no stock class; start from its run "
                "instead, with run.init_from"
            )
        if (
            model.connections.kind == "heads"
            and self._files.config.model_type not in GATED_FAMILIES
        ):
            raise UserError(
                f"model.connections.kind=heads cannot take {model.pretrained}, a "
                f"{self._files.config.model_type} model. The families are "
                f"{', '.join(GATED_FAMILIES)}"
            )
        skeleton = copy.deepcopy(self._files.skeleton)
        attach_layers(skeleton)
        self._sizes, self._is_dense = sizes_of(skeleton), not moe_layers(skeleton)

    def settings(self, config: Config) -> Inherited:
        settings = {f"model.{key}": value for key, value in self._sizes.items()}
        if not self._is_dense or not config.model.moe.experts:
            self._refuse_routing(config.model, settings)
        return {key: (value, self._files.name) for key, value in settings.items()}

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        if config.data.tokenizer == "bpe":
            raise UserError(
                "data.tokenizer=bpe would give the pretrained embedding a new vocabulary; leave "
                "it out"
            )
        if anchored(config.data.tokenizer) != self._files.name:
            return super().tokenizer(config)
        return read_tokenizer(self._files.name, self._files.trusted, self._files.revision)

    def weights(self, config: Config) -> Source:
        self._files.check()
        if self._upcycles(config):
            warn_of_a_changed_start(config.model)
            return partial(upcycled_tensor, self._files.tensor, config)
        return self._stock_tensor

    def _stock_tensor(self, name: str) -> Tensor | None:
        return (
            None
            if ".routing.state." in name or name.startswith(GRAPH)
            else self._files.tensor(name)
        )

    def _backbone(
        self, config: Config, tokenizer: PreTrainedTokenizerBase | None
    ) -> PreTrainedConfig:
        theirs = self._files.config
        if self._upcycles(config):
            return upcycled_backbone(theirs, config)
        backbone = for_training(theirs, config)
        if config.model.connections.kind == "heads":
            backbone.head_graph = self._graph_record(config.model.connections).model_dump(
                mode="json"
            )
        return backbone

    def _graph_record(self, settings: ConnectionsConfig) -> GraphRecord:
        record = GraphRecord(settings=settings, backbone=self._files.frozen())
        if settings.encoder_in_use:
            encoder = SentenceEncoder(name := anchored(settings.encoder))
            record.encoder = Frozen(
                name=name, revision=encoder.revision, sha256=encoder.fingerprint()
            )
            record.encoder_width = encoder.width
        return record

    def _generation(self) -> dict[str, Any]:
        return self._files.generation()

    def _upcycles(self, config: Config) -> bool:
        return self._is_dense and bool(config.model.moe.experts)

    def _refuse_routing(self, model: ModelConfig, settings: dict[str, Any]) -> None:
        """Settings that only our own layers could follow."""
        defaults = flatten(ModelConfig().model_dump(mode="json"), "model.")
        for key, value in flatten(model.given(), "model.").items():
            routing = key.startswith(("model.moe.", "model.paths.", "model.reinit_fraction"))
            if routing and key not in settings and value not in (defaults.get(key), 0, None):
                reason = (
                    "is dense; give model.moe.experts to upcycle it"
                    if self._is_dense
                    else "keeps its own routers and experts"
                )
                raise UserError(f"{key} cannot apply, since {self._files.name} {reason}")


def with_origin(plan: Callable[[Inherited], Job]) -> tuple[Job, Origin]:
    """Plan a job, and plan it again with what its origin decides."""
    job = plan({})
    origin = _open_origin(job.config)
    settings = origin.settings(job.config)
    return plan(settings) if settings else job, origin


def _open_origin(config: Config) -> Origin:
    """Once the run has a checkpoint, that stands in for what it started from, which may be gone."""
    run = config.run
    if not (run.init_from or config.model.pretrained):
        return Origin()
    if run.dir and saved_steps(RunFolder(user_path(run.dir))):
        return FromCheckpoint(open_trained(run.dir))
    return (
        FromCheckpoint(open_trained(run.init_from))
        if run.init_from
        else FromPretrained(config.model)
    )
