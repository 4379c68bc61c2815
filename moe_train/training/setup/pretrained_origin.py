"""A run's model that comes from a pretrained one: as it is, upcycled, or with gated heads."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.checkpoint.original import write_original
from moe_train.config.fields import Precision
from moe_train.config.loader import FixedSettings
from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.config.seams import ROUTERS
from moe_train.config.tree import flatten
from moe_train.data.tokenizer import keep_own_start, read_tokenizer
from moe_train.errors import UserError
from moe_train.extensions.head_gates.model import GRAPH, Frozen, GraphRecord
from moe_train.extensions.head_gates.sentence_encoder import SentenceEncoder
from moe_train.extensions.head_gates.settings import GATED_FAMILIES
from moe_train.files import anchored
from moe_train.loading import upcycling
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import for_training, warn_of_jitter
from moe_train.models.hf.families import facts_of
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.sizes import sizes_of
from moe_train.models.initial_weights import Source
from moe_train.models.moe.experts import is_factor
from moe_train.records import LazyTensor
from moe_train.training.setup.origin import Origin, tokenizer_for_trained

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


def open_pretrained(model: ModelConfig) -> Origin:
    files = Pretrained(str(model.pretrained), model.revision, model.trust_remote_code)
    if architecture_of(files.config).is_ours:
        raise UserError(
            f"{model.pretrained} is an export that has no class in transformers; start from its "
            "run instead, with run.init_from"
        )
    if reason := facts_of(files.config).refusal:
        raise UserError(f"{model.pretrained} cannot be trained: {reason}")
    skeleton = copy.deepcopy(files.skeleton)
    is_dense = not observe_layers(skeleton)
    upcycles = is_dense and model.moe.experts
    kind = _Gated if model.connections.kind == "heads" else _Upcycled if upcycles else _AsItIs
    return kind(files, sizes_of(skeleton), is_dense)


class _FromFiles(Origin):
    def __init__(self, files: Pretrained, sizes: dict[str, Any], is_dense: bool) -> None:
        self._files, self._is_dense = files, is_dense
        self._settings = {f"model.{key}": (value, files.name) for key, value in sizes.items()}

    def settings(self, config: Config) -> FixedSettings:
        """Refuses those that only our own layers could follow."""
        defaults = flatten(ModelConfig().model_dump(mode="json"), "model.")
        for key, value in flatten(config.model.given(), "model.").items():
            routing = key.startswith(("model.moe.", "model.paths.", "model.reinit_fraction"))
            if routing and key not in self._settings and value not in (defaults.get(key), 0, None):
                dense = "is dense; give model.moe.experts to upcycle it"
                reason = dense if self._is_dense else "keeps its own routers and experts"
                raise UserError(f"{key} cannot apply, since {self._files.name} {reason}")
        return self._settings

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        if anchored(config.data.tokenizer) != self._files.name:
            return tokenizer_for_trained(config.data.tokenizer)
        return self._own_tokenizer()

    def _own_tokenizer(self) -> PreTrainedTokenizerBase:
        files, advice = self._files, "without data.tokenizer, the model's own is used"
        tokenizer = read_tokenizer(files.name, files.trusted, files.revision, advice)
        keep_own_start(tokenizer)
        return tokenizer

    def _replaced_tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        if anchored(config.data.tokenizer) == self._files.name:
            return None
        has_one = any(map(self._files.files.find, _VOCABULARY_FILES))
        return self._own_tokenizer() if has_one else None

    def _matrix(self, config: Config, name: str) -> Tensor | LazyTensor:
        self._files.check()
        return self._files.lazy(name)

    def weights(self, config: Config) -> Source:
        self._files.check()
        warn_of_jitter(self._files.config)
        return self._tensor

    def dtype(self) -> Precision:
        return self._files.dtype()

    def _tensor(self, name: str) -> Tensor | LazyTensor | None:
        return None if ".routing.state." in name or is_factor(name) else self._files.lazy(name)

    def _backbone(self, config: Config) -> PreTrainedConfig:
        return for_training(self._files.config, config)

    def _generation(self) -> dict[str, Any]:
        return self._files.generation()


class _AsItIs(_FromFiles):
    def keep_original(self, folder: Path) -> None:
        write_original(self._files, folder)


class _Upcycled(_FromFiles):
    def settings(self, config: Config) -> FixedSettings:
        """LoRA would leave the new routers as random as they start."""
        train = config.train
        if train.lora.rank and _has_router_weights(config) and not train.is_given("unfreeze"):
            return {**self._settings, "train.unfreeze": (["router"], "upcycling with LoRA")}
        return self._settings

    def weights(self, config: Config) -> Source:
        self._files.check()
        train = config.train
        if _has_router_weights(config) and train.trains_in_part and "router" not in train.unfreeze:
            raise UserError(
                "the upcycled model's routers would stay as random as they start; add router to "
                "train.unfreeze or, for routing that is not learnt, set model.moe.router=hash"
            )
        upcycling.warn_of_a_changed_start(config.model)
        return partial(upcycling.upcycled_tensor, self._files.tensor, config)

    def _backbone(self, config: Config) -> PreTrainedConfig:
        return upcycling.upcycled_backbone(self._files.config, config)


def _has_router_weights(config: Config) -> bool:
    model = config.model
    return model.paths.enabled or any(ROUTERS.load(p.router).learns for p in model.moe.pools())


class _Gated(_FromFiles):
    def settings(self, config: Config) -> FixedSettings:
        if (family := self._files.config.model_type) not in GATED_FAMILIES:
            raise UserError(
                f"model.connections.kind=heads cannot take {config.model.pretrained}, a {family} "
                f"model. The families are {', '.join(GATED_FAMILIES)}"
            )
        # With experts, the config's own check refuses it once it has these sizes.
        return self._settings if config.model.moe.experts else super().settings(config)

    def _tensor(self, name: str) -> Tensor | LazyTensor | None:
        return None if name.startswith(GRAPH) else self._files.lazy(name)

    def _backbone(self, config: Config) -> PreTrainedConfig:
        backbone, settings = super()._backbone(config), config.model.connections
        record = GraphRecord(settings=settings, backbone=self._files.frozen())
        if settings.encoder_in_use:
            encoder = SentenceEncoder(name := anchored(settings.encoder))
            sha256 = encoder.fingerprint()
            record.encoder = Frozen(name=name, revision=encoder.revision, sha256=sha256)
            record.encoder_width = encoder.width
        backbone.head_graph = record.model_dump(mode="json")
        return backbone
