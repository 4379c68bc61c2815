"""What the rest of the package needs to know of each kind of model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from moe_train.config.extensions import Extension, marked_in
from moe_train.errors import UserError
from moe_train.models.hf.export_forms import ExportForm, portable_form, transformers_form
from moe_train.models.hf.wrappers import TEXT_ONLY, is_text_only, leave_out_others
from moe_train.models.transformer.connected import ConnectedBlock
from moe_train.models.transformer.routed_lm import RoutedConfig, RoutedForCausalLM


class Frozen(BaseModel):
    """Names a model that checkpoints leave out."""

    name: str
    revision: str | None
    sha256: str  # of its weights

    def check(self, sha256: str) -> None:
        if sha256 != self.sha256:
            raise UserError(
                f"the weights of {self.name} have changed since the run trained with "
                "them, and its checkpoints leave them out; restore that model"
            )


class Architecture:
    """One of transformers' own models."""

    is_ours = False  # whether it has our backbone, on the fused norms and attention
    isolates_documents = False  # whether packed ones are known not to see each other
    trains_blocks = True
    learns_new_tokens = True  # whether a fine-tune may give its embedding further rows
    auto_class: Any = AutoModelForCausalLM  # that loads its export

    def __init__(self, backbone: PreTrainedConfig) -> None:
        self.backbone = backbone

    @staticmethod
    def frozen_source(backbone: Mapping[str, Any]) -> Frozen | None:
        return None

    def build(self, trusted: bool) -> PreTrainedModel:
        options = {"dtype": torch.float32, "trust_remote_code": trusted}
        return self.auto_class.from_config(self.backbone, **options)

    def equip(
        self, model: PreTrainedModel, tokenizer: Callable[[], PreTrainedTokenizerBase]
    ) -> None:
        """Give a built model what it needs beside its own weights."""

    def not_causal(self) -> str | None:
        """Return why the model does not predict each next token of a text, if it does not."""
        return None

    def export_form(self, biased: bool) -> ExportForm | None:
        """Return the form to export in, if any.

        `biased` says whether a selection bias is in use.
        """
        return portable_form(self.backbone, self.backbone)

    def extra_multiplications(self, model: PreTrainedModel) -> int:
        """Count a token's multiplications beyond one for each weight."""
        return 0

    def extra_activations(self) -> tuple[int, int]:
        """Return the further bytes that training keeps for a token: between blocks, and in each."""
        return 0, 0

    def random_inputs(self, shape: tuple[int, int], draw: torch.Generator) -> dict[str, Tensor]:
        """Return arguments for the model's forward, with [R, L] positions."""
        vocabulary = self.backbone.get_text_config().vocab_size
        return {"input_ids": torch.randint(vocabulary, shape, generator=draw)}


class _Wrapper(Architecture):
    """A multimodal model of transformers', of which a run holds only the text model."""

    auto_class = AutoModelForMultimodalLM

    def build(self, trusted: bool) -> PreTrainedModel:
        model = super().build(trusted)
        if is_text_only(self.backbone):
            leave_out_others(model)
        return model


class RoutedArchitecture(Architecture):
    """Our own model."""

    is_ours = True
    isolates_documents = True

    def build(self, trusted: bool) -> PreTrainedModel:
        return RoutedForCausalLM(self.backbone)

    def not_causal(self) -> str | None:
        if self.backbone.objective != "causal":
            return f"this model's objective is {self.backbone.objective}"
        return None

    def export_form(self, biased: bool) -> ExportForm:
        return transformers_form(self.backbone, biased)

    def extra_multiplications(self, model: PreTrainedModel) -> int:
        return sum(b.repeated_weights() for b in model.modules() if isinstance(b, ConnectedBlock))


def architecture_of(backbone: PreTrainedConfig) -> Architecture:
    if extension := extension_in(backbone):
        architecture: Architecture = extension.load("architecture")(backbone)
        return architecture
    if isinstance(backbone, RoutedConfig):
        return RoutedArchitecture(backbone)
    return _Wrapper(backbone) if hasattr(backbone, TEXT_ONLY) else Architecture(backbone)


def extension_in(backbone: PreTrainedConfig) -> Extension | None:
    """Return the extension that made a model.

    Only one that wraps pretrained models can have made any but ours, whose configs may have an
    entry such as `bits` for reasons of their own.
    """
    extension = marked_in(vars(backbone))
    if extension and (extension.source or isinstance(backbone, RoutedConfig)):
        return extension
    return None


def frozen_source(backbone: Mapping[str, Any]) -> Frozen | None:
    """Return the model whose frozen weights the checkpoints with this stored config leave out."""
    if extension := marked_in(backbone):
        architecture: type[Architecture] = extension.load("architecture")
        return architecture.frozen_source(backbone)
    return None
