"""One of our models in plain operations, with a signature for ONNX. B rows of L positions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from transformers import PreTrainedModel

from moe_train.data.events.schema import Schema
from moe_train.errors import first_that_holds
from moe_train.models.moe.layer import Experts
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.transformer.layer_loop import within_documents
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.patching import replaced

_ROUTERS = ("softmax", "sigmoid", "top_p", "relu", "expert_choice")


def onnx_obstacle(model: PreTrainedModel) -> str | None:
    config = model.config
    if not isinstance(config, RoutedConfig):
        return "a pretrained model's own class; export it as hf, and convert that with Optimum"
    routers = {pool.router for layer in moe_layers(model) for pool in layer.config.pools()}
    obstacles = {
        "paths": (config.paths or {}).get("enabled"),
        **{f"the {router} router": router not in _ROUTERS for router in routers},
        "a sliding window": "sliding_attention" in config.layer_types,
        "rotary positions that depend on the length": (
            config.rope_parameters["rope_type"] in ("dynamic", "longrope")
        ),
    }
    return first_that_holds(obstacles)


class Portable(nn.Module):
    def __init__(self, model: PreTrainedModel, targets: list[str]) -> None:
        super().__init__()
        self.model = model
        self.schema = Schema.model_validate(model.config.events) if model.config.events else None
        self.places = [self.schema.place(name) for name in targets] if self.schema else []
        self.outputs = (
            [f"predicted_{name}" for name in targets] + ["hidden"] if self.schema else ["logits"]
        )

    def examples(self, rows: int, length: int) -> dict[str, Tensor]:
        """Random inputs by name, in the order of `forward`'s. The last row ends in padding."""
        generator = torch.Generator().manual_seed(rows * length)
        config = self.model.config
        shape = (rows, length)
        inputs = (
            {}
            if self.schema
            else {"input_ids": torch.randint(config.vocab_size, shape, generator=generator)}
        )
        for column in self.schema.columns[: self.schema.inputs] if self.schema else ():
            reals = column.mean + column.std * torch.randn(shape, generator=generator).double()
            reals[torch.rand(shape, generator=generator) < 0.1] = torch.nan
            codes = torch.randint(len(column.spellings), shape, generator=generator)
            inputs[f"input_{column.name}"] = reals if column.kind == "real" else codes
        inputs["attention_mask"] = torch.ones(shape, dtype=torch.int64)
        inputs["attention_mask"][-1, 1 + length // 2 :] = 0
        if config.objective == "masked":
            inputs["masked"] = torch.rand(shape, generator=generator) < 0.2
        if config.objective == "denoise":
            inputs["noise_level"] = torch.rand(rows, generator=generator) / 2
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        given = {name: tensor for name, tensor in inputs.items() if not name.startswith("input_")}
        if self.schema:
            columns = [
                (c, inputs[f"input_{c.name}"]) for c in self.schema.columns[: self.schema.inputs]
            ]
            scaled = [
                v if c.kind == "category" else (v - v.new_tensor(c.mean)) / v.new_tensor(c.std)
                for c, v in columns
            ]
            given["events"] = torch.stack([values.float() for values in scaled], 2)
        else:
            given["input_ids"] = inputs["input_ids"]
        present = inputs["attention_mask"]
        arguments: dict[str, object] = {**given, "use_cache": False}
        if not self.model.model.sees_all:  # transformers' own mask would fix the length
            mask = within_documents(present[..., None].float(), None, present)
            places = torch.arange(present.shape[1])
            arguments["attention_mask"] = {
                "full_attention": mask.where(places <= places[:, None], torch.finfo().min)
            }
        hidden = self.model.model(**arguments).last_hidden_state
        logits = self.model.lm_head(hidden)
        return (*self._by_target(self.schema, logits), hidden) if self.schema else (logits,)

    def _by_target(self, schema: Schema, logits: Tensor) -> Iterator[Tensor]:
        for place in self.places:
            column, own = schema.columns[place], logits[..., schema.outputs(place)]
            values = own[..., 0].double()
            yield (
                own
                if column.kind == "category"
                else values * values.new_tensor(column.std) + values.new_tensor(column.mean)
            )

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.modules():
                if isinstance(module, Experts):
                    stack.enter_context(replaced(module, "forward", partial(_experts, module)))
            yield


def _experts(
    stack: Experts, hidden: Tensor, indices: Tensor, weights: Tensor, *_: object
) -> Tensor:
    """Each expert gathers its own tokens, so the graph does only the work that the routes ask."""
    total = torch.zeros_like(hidden)
    for expert in range(len(stack.down_proj)):
        chosen = indices == expert
        tokens = chosen.any(1).nonzero()[:, 0]
        gate, up = (linear(hidden[tokens], half) for half in stack.gate_up_proj[expert].chunk(2))
        weight = weights.where(chosen, 0).sum(1, keepdim=True)[tokens]
        total = total.index_put(
            (tokens,), total[tokens] + weight * linear(silu(gate) * up, stack.down_proj[expert])
        )
    return total
