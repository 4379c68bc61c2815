"""A frozen model whose heads read each other through gates. It keeps its class and its names."""

from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast

from moe_train.config.connections import ConnectionsConfig
from moe_train.extensions.head_gates.block import GatedBlock
from moe_train.extensions.head_gates.graph import Gating, HeadGraph
from moe_train.models.architectures import Frozen
from moe_train.models.transformer.layer_loop import begin_pass

GRAPH = "model.graph."  # begins the names of all that is not the frozen model's


class GraphRecord(BaseModel):
    """Kept in the frozen model's config, as `head_graph`."""

    settings: ConnectionsConfig
    backbone: Frozen
    encoder: Frozen | None = None
    encoder_width: int = 0

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "GraphRecord":
        return cls.model_validate(config.head_graph)


class GatedModel(nn.Module):
    has_own_attention = True  # so no kernel for plain causal attention can stand in

    def __init__(self, stock: Any, record: GraphRecord) -> None:
        super().__init__()
        self.config = config = stock.config
        self.embed_tokens = stock.embed_tokens
        self.norm = stock.norm
        self.rotary_emb = stock.rotary_emb
        self.layers = nn.ModuleList(map(GatedBlock, stock.layers))
        sizes = config.num_hidden_layers, config.num_attention_heads, config.hidden_size
        self.graph = HeadGraph(*sizes, record.encoder_width, record.settings)

    def forward(
        self,
        input_ids: Tensor | None = None,
        gates: Tensor | None = None,
        normed: bool = True,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Run, by default with the predictor's soft gates.

        A cache keeps those of its first pass.
        """
        if kwargs.pop("output_hidden_states", None) or kwargs.pop("output_attentions", None):
            raise ValueError("a model with gated heads gives no hidden states or attention weights")
        graph = self.graph
        start = begin_pass(self, input_ids, **kwargs)
        if gates is None:
            gates = getattr(start.cache, "gates", None)
        if gates is None:
            gates = graph(_from_first_token(input_ids, kwargs.get("attention_mask")), Gating())
        if start.cache is not None:
            start.cache.gates = gates
        stream = ungated = start.embedded  # all that is added to it, and all but the heads
        sent: list[Tensor] = []
        into_layers = gates.split(graph.heads, 2)
        for layer, (block, arguments) in enumerate(zip(self.layers, start.arguments, strict=True)):
            inputs = ungated[:, None].expand(-1, graph.heads, -1, -1)
            if sent:
                inputs = inputs + graph.receive(into_layers[layer], sent, normed)
            stream, outputs, rest = block(stream, inputs, **arguments)
            ungated = ungated + rest
            sent.append(graph.send(layer, outputs) if normed else outputs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(stream), cache=start.cache)


def _from_first_token(ids: Tensor | None, mask: Any) -> Tensor:
    if ids is None or (isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all()):
        raise ValueError(
            "the gates come from a sequence's first input_ids; give those, padded on the right"
        )
    return ids
