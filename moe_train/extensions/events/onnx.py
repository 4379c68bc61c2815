"""A model of events for ONNX, in which each column goes in and comes out in its own units."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.exporting.onnx_graph import Portable
from moe_train.extensions.events.schema import Column, Schema


class PortableEvents(Portable):
    needs_tokenizer = False

    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        super().__init__(model, config)
        self.schema = schema = Schema.model_validate(model.config.events)
        self.targets = [schema.columns[schema.place(name)] for name in config.data.events.targets]
        self.units = {f"predicted_{column.name}": column.std for column in self.targets}
        self.units["hidden"] = 1
        self.metadata = {"columns": schema.model_dump_json()}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        arguments = {name: value for name, value in inputs.items() if not name.startswith("input_")}
        columns = [
            _standardised(column, inputs[f"input_{column.name}"])
            for column in self.schema.input_columns
        ]
        hidden = self._hidden(arguments | {"events": torch.stack(columns, 2)})
        logits = self.model.lm_head(hidden)
        return *(self._prediction(column, logits) for column in self.targets), hidden

    def _prediction(self, column: Column, logits: Tensor) -> Tensor:
        outputs = logits[..., self.schema.outputs(self.schema.place(column.name))]
        if column.kind == "category":
            return outputs
        values = outputs[..., 0].double()
        return values * values.new_tensor(column.std) + values.new_tensor(column.mean)

    def _random_inputs(self, shape: tuple[int, int], draw: torch.Generator) -> dict[str, Tensor]:
        inputs = {}
        for column in self.schema.input_columns:
            reals = column.mean + column.std * torch.randn(shape, generator=draw).double()
            reals[torch.rand(shape, generator=draw) < 0.1] = torch.nan
            codes = torch.randint(len(column.spellings), shape, generator=draw)
            inputs[f"input_{column.name}"] = reals if column.kind == "real" else codes
        return inputs


def _standardised(column: Column, values: Tensor) -> Tensor:
    if column.kind == "real":
        values = (values - values.new_tensor(column.mean)) / values.new_tensor(column.std)
    return values.float()
