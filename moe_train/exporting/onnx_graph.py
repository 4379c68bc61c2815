"""One of our models in plain operations, with a signature for ONNX."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.errors import first_that_holds
from moe_train.models.architectures import architecture_of, extension_in
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.transformer.layer_loop import within_documents

_ROUTERS = ("softmax", "sigmoid", "top_p", "relu", "expert_choice")


def onnx_obstacle(model: PreTrainedModel) -> str | None:
    """Return what the model has that the ONNX graph cannot express, if anything."""
    config = model.config
    if not architecture_of(config).is_ours:
        return "a pretrained model's own class; export it as hf, and convert that with Optimum"
    routers = {pool.router for layer in moe_layers(model) for pool in layer.config.pools()}
    obstacles = {
        "paths": (config.paths or {}).get("enabled"),
        **{f"the {router} router": router not in _ROUTERS for router in routers},
        **{f"the experts {x.config.expert}": x.stack.why_unfused for x in moe_layers(model)},
        "a sliding window": "sliding_attention" in config.layer_types,
        "rotary positions that depend on the length": (
            config.rope_parameters["rope_type"] in ("dynamic", "longrope")
        ),
    }
    return first_that_holds(obstacles)


class Portable(nn.Module):
    """Wraps a model of tokens, so that it takes and gives plain tensors."""

    needs_tokenizer = True

    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        super().__init__()
        self.model = model
        self.units = {"logits": 1.0}  # each output, and the size of its values
        self.metadata: dict[str, str] = {}  # for the ONNX file

    def examples(self, rows: int, length: int) -> dict[str, Tensor]:
        """Return random inputs by name, in `forward`'s order. The last sequence ends in padding."""
        generator = torch.Generator().manual_seed(rows * length)
        shape = rows, length
        inputs = self._random_inputs(shape, generator)
        inputs["attention_mask"] = torch.ones(shape, dtype=torch.int64)
        inputs["attention_mask"][-1, 1 + length // 2 :] = 0
        if self.model.config.objective == "masked":
            inputs["masked"] = torch.rand(shape, generator=generator) < 0.2
        if self.model.config.objective == "denoise":
            inputs["noise_level"] = torch.rand(rows, generator=generator) / 2
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (self.model.lm_head(self._hidden(inputs)),)

    def _hidden(self, inputs: dict[str, Tensor]) -> Tensor:
        present = inputs["attention_mask"]
        arguments: dict[str, object] = {**inputs, "use_cache": False}
        if not self.model.model.sees_all:  # transformers' own mask would fix the length
            mask = within_documents(present[..., None].float(), None, present)
            places = torch.arange(present.shape[1])
            arguments["attention_mask"] = {
                "full_attention": mask.where(places <= places[:, None], torch.finfo().min)
            }
        hidden: Tensor = self.model.model(**arguments).last_hidden_state
        return hidden

    def _random_inputs(self, shape: tuple[int, int], draw: torch.Generator) -> dict[str, Tensor]:
        return {"input_ids": torch.randint(self.model.config.vocab_size, shape, generator=draw)}


def portable_of(model: PreTrainedModel, config: Config) -> Portable:
    extension = extension_in(model.config)
    kind: type[Portable] = extension.load("onnx") if extension and extension.onnx else Portable
    return kind(model, config)


class GatheringExperts(nn.Module):
    """Each expert gathers its own tokens, so the graph does only the work that the routes ask."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.gate_up_proj = fused.gate_up_proj
        self.down_proj = fused.down_proj

    def forward(self, hidden: Tensor, indices: Tensor, weights: Tensor, *_: object) -> Tensor:
        total = torch.zeros_like(hidden)
        for expert in range(len(self.down_proj)):
            chosen = indices == expert
            tokens = chosen.any(1).nonzero()[:, 0]
            gate, up = (linear(hidden[tokens], half) for half in self.gate_up_proj[expert].chunk(2))
            weight = weights.where(chosen, 0).sum(1, keepdim=True)[tokens]
            output = weight * linear(silu(gate) * up, self.down_proj[expert])
            total = total.index_put((tokens,), total[tokens] + output)
        return total
