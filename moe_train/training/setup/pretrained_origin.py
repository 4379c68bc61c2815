"""A run's model that comes from a pretrained one: as it is, upcycled, or with gated heads."""

import copy
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.checkpoint.pretrained import Pretrained
from moe_train.config.connections import GATED_FAMILIES, ConnectionsConfig
from moe_train.config.job import Inherited
from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.data.tokenizer import (
    read_tokenizer,
)
from moe_train.errors import UserError
from moe_train.files import anchored
from moe_train.models.builder import for_training
from moe_train.models.connections.gated_lm import GRAPH, Frozen, GraphRecord
from moe_train.models.connections.sentence_encoder import SentenceEncoder
from moe_train.models.finetune.upcycling import (
    upcycled_backbone,
    upcycled_tensor,
    warn_of_a_changed_start,
)
from moe_train.models.hf.layer import attach_layers
from moe_train.models.hf.sizes import sizes_of
from moe_train.models.initial_weights import Source
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.training.setup.origin import Origin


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
