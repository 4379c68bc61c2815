"""A frozen model of transformers', with trained gates between its attention heads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.extensions.head_gates.model import GatedModel, GraphRecord
from moe_train.extensions.head_gates.sentence_encoder import SentenceEncoder
from moe_train.models.architectures import Architecture, Frozen


class GatedArchitecture(Architecture):
    isolates_documents = True
    trains_blocks = False
    learns_new_tokens = False

    @staticmethod
    def frozen_source(backbone: Mapping[str, Any]) -> Frozen:
        return GraphRecord.model_validate(backbone["head_graph"]).backbone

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
        heads = self.backbone.num_attention_heads
        blocks = self.backbone.num_hidden_layers
        edges = heads**2 * blocks * (blocks - 1) // 2
        # Each query head projects keys and values of its own.
        repeats = heads // self.backbone.num_key_value_heads - 1
        repeated = 2 * repeats * _size(model.model.layers[0].self_attn.k_proj)
        # The graph's weights run once for a sequence, and not for each token.
        return int(edges * self.backbone.hidden_size + blocks * repeated - _size(model.model.graph))

    def extra_activations(self) -> tuple[int, int]:
        """Count each head's input and output, and within a block its normed input, all in fp32."""
        for_all_heads = 4 * self.backbone.num_attention_heads * self.backbone.hidden_size
        return 2 * self.backbone.num_hidden_layers * for_all_heads, for_all_heads


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
