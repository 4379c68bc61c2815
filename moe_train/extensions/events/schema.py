"""What was fitted on a table's training events. A tokenizer carries it wherever that goes."""

from itertools import accumulate

from pydantic import BaseModel
from transformers import PreTrainedTokenizerBase

from moe_train.config.events import Kind
from moe_train.data.tokenizer import spelling_tokenizer
from moe_train.errors import UserError

EMPTY, OTHER, FIRST_LABEL = 0, 1, 2  # a category's codes


class Column(BaseModel):
    name: str
    kind: Kind
    labels: list[str] = []  # of a category, the most frequent first
    counts: list[int] = []  # of each of its codes
    mean: float = 0.0  # of a real
    std: float = 1.0

    @property
    def spellings(self) -> list[str]:
        """A name for each of its rows in the embedding and in the output layer."""
        if self.kind == "category":
            return ["", "(other)", *self.labels]
        return ["", "(present)", "(value)"]


class Schema(BaseModel):
    columns: list[Column]  # the inputs first
    inputs: int

    @property
    def input_columns(self) -> list[Column]:
        return self.columns[: self.inputs]

    @property
    def firsts(self) -> list[int]:
        """Each column's first row."""
        return list(accumulate((len(column.spellings) for column in self.columns[:-1]), initial=0))

    def place(self, name: str) -> int:
        return [column.name for column in self.columns].index(name)

    def outputs(self, place: int) -> slice:
        """Return a column's outputs: a category's logits, or a real's one standardised value."""
        column = self.columns[place]
        first = self.firsts[place]
        end = first + len(column.spellings)
        return slice(first if column.kind == "category" else end - 1, end)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        names = (f"{c.name}={spelling}" for c in self.columns for spelling in c.spellings)
        spellings: dict[str, None] = {}
        for name in names:
            spellings[f"{name}#{len(spellings)} " if f"{name} " in spellings else f"{name} "] = None
        return spelling_tokenizer([*spellings, "<end>"], events=self.model_dump_json())


def schema_in(tokenizer: PreTrainedTokenizerBase) -> Schema:
    if not (stored := tokenizer.init_kwargs.get("events")):
        raise UserError("data.format is events, but the run that this starts from is not of events")
    return Schema.model_validate_json(stored)
