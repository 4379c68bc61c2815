"""What the rest of the package needs to know of each kind of model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from moe_train.extensions.head_gates.model import Frozen, GatedModel, GraphRecord
from moe_train.extensions.head_gates.sentence_encoder import SentenceEncoder
from moe_train.models.hf.export_forms import Form, portable_form, stock_form
from moe_train.models.hf.wrappers import TEXT_ONLY, is_text_only, leave_out_others
from moe_train.models.transformer.connected import ConnectedBlock
from moe_train.models.transformer.routed_lm import RoutedConfig, RoutedForCausalLM


class Architecture:
    """One of transformers' own models."""

    is_ours = False  # whether it has our backbone, on the fused norms and attention
    isolates_documents = False  # whether packed ones are known not to see each other
    trains_blocks = True
    auto_class: Any = AutoModelForCausalLM  # that loads its export

    def __init__(self, backbone: PreTrainedConfig) -> None:
        self.backbone = backbone

    def build(self, trusted: bool) -> PreTrainedModel:
        options = {"dtype": torch.float32, "trust_remote_code": trusted}
        return self.auto_class.from_config(self.backbone, **options)

    def equip(
        self, model: PreTrainedModel, tokenizer: Callable[[], PreTrainedTokenizerBase]
    ) -> None:
        """Give a built model what it needs beside its own weights."""

    def not_causal(self) -> str | None:
        """Why the model cannot be trusted to predict each next token of a text, if it cannot."""
        return None

    def export_form(self, biased: bool) -> Form | None:
        """None if there is nothing to export. `biased` says whether a selection bias is in use."""
        return portable_form(self.backbone, self.backbone)

    def extra_multiplications(self, model: PreTrainedModel) -> int:
        """For a token, beyond one for each weight."""
        return 0


class _Wrapper(Architecture):
    """A multimodal model of transformers', of which a run holds only the text model."""

    auto_class = AutoModelForMultimodalLM

    def build(self, trusted: bool) -> PreTrainedModel:
        model = super().build(trusted)
        if is_text_only(self.backbone):
            leave_out_others(model)
        return model


class _Ours(Architecture):
    is_ours = isolates_documents = True

    def build(self, trusted: bool) -> PreTrainedModel:
        return RoutedForCausalLM(self.backbone)

    def not_causal(self) -> str | None:
        config = self.backbone
        if config.events or config.bits:
            return f"this is a model of {'events' if config.events else 'bits'}"
        if config.objective != "causal":
            return f"this model's objective is {config.objective}"
        return None

    def export_form(self, biased: bool) -> Form:
        return stock_form(self.backbone, biased)

    def extra_multiplications(self, model: PreTrainedModel) -> int:
        return sum(b.repeated_weights() for b in model.modules() if isinstance(b, ConnectedBlock))


class _GatedHeads(Architecture):
    """A frozen model of transformers', with trained gates between its attention heads."""

    isolates_documents, trains_blocks = True, False

    def build(self, trusted: bool) -> PreTrainedModel:
        model = super().build(trusted).requires_grad_(False)
        model.model = GatedModel(model.model, GraphRecord.of(self.backbone))
        return model

    def equip(
        self, model: PreTrainedModel, tokenizer: Callable[[], PreTrainedTokenizerBase]
    ) -> None:
        if frozen := GraphRecord.of(self.backbone).encoder:
            encoder = SentenceEncoder(frozen.name, frozen.revision)
            frozen.check(encoder.fingerprint())
            model.model.graph.predictor.embed = partial(encoder.embed, tokenizer=tokenizer())

    def not_causal(self) -> str:
        return "this model's gates come from a prefix, which must not be scored"

    def export_form(self, biased: bool) -> None:
        return None

    def extra_multiplications(self, model: PreTrainedModel) -> int:
        config, body = self.backbone, model.model
        heads, blocks = config.num_attention_heads, config.num_hidden_layers
        edges = heads**2 * blocks * (blocks - 1) // 2
        keys, graph = (
            sum(p.numel() for p in module.parameters())
            for module in (body.layers[0].self_attn.k_proj, body.graph)
        )
        repeated = 2 * keys * (heads // config.num_key_value_heads - 1)
        # The graph's own weights run once for a sequence.
        return int(edges * config.hidden_size + blocks * repeated - graph)


def architecture_of(backbone: PreTrainedConfig) -> Architecture:
    if isinstance(backbone, RoutedConfig):
        return _Ours(backbone)
    if hasattr(backbone, TEXT_ONLY):
        return _Wrapper(backbone)
    return (_GatedHeads if hasattr(backbone, "head_graph") else Architecture)(backbone)


def frozen_source(backbone: dict[str, Any]) -> Frozen | None:
    """From a stored config: the model whose frozen weights its checkpoints leave out, if any."""
    record = backbone.get("head_graph")
    return GraphRecord.model_validate(record).backbone if record else None
