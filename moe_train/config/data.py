"""The `data` section."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from moe_train.config.bits import BitsConfig
from moe_train.config.events import EventsConfig
from moe_train.config.fields import (
    Count,
    Fixed,
    Free,
    NonNegative,
    Section,
    Size,
    Steers,
    Text,
    listed,
)
from moe_train.config.seams import Arguments
from moe_train.errors import UserError

BUILTIN = "builtin"
BUILTIN_SOURCES = {"code": "builtin:code", "reference": "builtin:reference"}
UNNAMED = "data"

Format = Literal["auto", "text", "jsonl", "json", "csv", "parquet"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
Quotes = Literal["auto", "csv", "text"]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try cp1252 or shift_jis") from None


Encoding = Annotated[Text, AfterValidator(_known_encoding)]
Locations = Annotated[list[Text], Field(min_length=1), BeforeValidator(listed)]


class SourceConfig(Section):
    path: Locations
    """A file, folder, glob or hub dataset, or a list of them."""
    weight: Fixed[NonNegative | None] = None
    """Relative share of the training sequences. Default: the source's size. With 0, the source \
waits for one of `stages` to give it a weight."""
    format: Literal[Format, "tokens"] | None = None
    """The source's file format. Default: `data.format`."""
    token_dtype: TokenDtype | None = None
    """The type of the ids in the source's headerless token files. Default: `data.token_dtype`."""
    text_field: Text | None = None
    """The field or column that holds the source's text. Default: `data.text_field`."""
    encoding: Encoding | None = None
    """The source's text encoding. Default: `data.encoding`."""
    quotes: Quotes | None = None
    """What a double quote is in the source's tables. Default: `data.quotes`."""
    rename: dict[Text, Text | None] = Field(default_factory=dict)
    """The source's own additions to `data.rename`."""
    subset: Text | None = None
    """The configuration of a hub dataset, or of a folder whose card lists several."""
    split: Text = "train"
    """The split of a dataset's folder or of a hub dataset. In `data.val` the default is its \
`validation` split, or else `test`."""
    revision: Text | None = None
    """A hub dataset's branch, tag or commit."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | SourceConfig) else {"path": value}


Sources = Annotated[dict[Text, SourceConfig], Field(min_length=1)]


def name_sources(value: Any) -> Any:
    """Expand the short spellings of `data.train` and `data.val` to a mapping of named sources."""
    if value == BUILTIN:
        return dict(BUILTIN_SOURCES)
    if value is None or (isinstance(value, dict) and not value.keys() & SourceConfig.model_fields):
        return value
    return {UNNAMED: value}


class DataConfig(Section):
    train: Free[dict[Text, SourceConfig]] = Field(default_factory=dict)
    """Training data: `builtin`, one source, or a mapping from names to sources. Only the \
demonstration presets have any."""
    val: Free[Sources | None] = None
    """Validation data, given like `data.train`. Default: held out of each training source."""
    val_fraction: Free[Annotated[float, Field(gt=0, le=0.5)]] = 0.02
    """Fraction of a source's bytes to hold out. For an event table it is a fraction of the \
events, and the default is 0.1. For a fine-tune it is 0.08."""
    val_max_bytes: Free[Size] = 4_000_000
    """Cap on the bytes held out of a source. For a fine-tune the default is 1,000,000."""
    format: Free[Literal[Format, "tokens", "events"]] = "auto"
    """`auto` detects each file's format from its content and name. `tokens` is for files of token \
ids, and `events` for event tables."""
    token_dtype: Free[TokenDtype | None] = None
    """The type of the ids in token files that have no header or `.idx` to state it."""
    text_field: Free[Text] = "text"
    """The field or column that holds a row's text. If a row has both a conversation and `text`, \
the conversation is used."""
    encoding: Free[Encoding] = "utf-8"
    """Encoding of the files that have no byte-order mark."""
    quotes: Free[Quotes] = "auto"
    """Whether a double quote in a table encloses a cell (`csv`) or is an ordinary character \
(`text`). `auto` reads as `csv`, but refuses a quoted cell that looks like several rows."""
    rename: Free[dict[Text, Text | None]] = Field(default_factory=dict)
    """Maps your names of columns, turns' fields and roles to moe-train's. `null` ignores one."""
    keep_special_tokens: Free[bool] = False
    """Read the spelling of a special token as that token, even where a text only mentions it."""
    tokenizer: Free[Text] = "bpe"
    """`bpe` (trained on your data), `bytes`, `bits`, or a tokenizer's hub id or folder. With \
`model.pretrained` the default is that model's."""
    chat_template: Free[Text | None] = None
    """The chat template: a Jinja file, or a tokenizer that has one. Default: the tokenizer's."""
    chat_template_kwargs: Free[Arguments] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. A row's own variables override \
them."""
    drop_unrenderable: Free[bool] = False
    """Leave out, and count, the conversations that the chat template cannot render whole."""
    pairs: Free[bool] = False
    """Read both answers of each preference pair, into one sequence. `dpo` turns it on."""
    vocab_size: Free[Annotated[Size, Field(ge=257)]] = 2048
    """Size of the `bpe` vocabulary. Other tokenizers bring their own."""
    seq_len: Fixed[Annotated[Size, Field(ge=2)]] = 256
    """Sequence length, in tokens. For conversations and pairs the default follows the data, up to \
the model's limit."""
    truncate: Free[bool] = False
    """Accept a sequence length that cuts more than 1 in 100 of a source's conversations."""
    seed: Fixed[Count | None] = None
    """Decides the order of the training sequences. Default: `run.seed`."""
    bits: Steers[BitsConfig] = Field(default_factory=BitsConfig)
    events: Steers[EventsConfig] = Field(default_factory=EventsConfig)

    _name_sources = field_validator("train", "val", mode="before")(name_sources)

    def require_training_data(self) -> None:
        if not self.train:
            raise UserError(
                "data.train is missing; give a file, a folder or a hub dataset, or "
                f"data.train={BUILTIN} for a demonstration on Python's standard library"
            )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        unweighted = [name for name, source in self.train.items() if source.weight is None]
        weighted = any(source.weight for source in self.train.values())
        if self.train and not (unweighted or weighted):
            raise ValueError("data.train gives every source a weight of 0; raise one")
        if unweighted and weighted:
            raise ValueError(
                f"data.train.{unweighted[0]}.weight is missing; give every source a weight, or none"
            )
        for name, source in (self.val or {}).items():
            if source.weight is not None:
                raise ValueError(f"data.val.{name}.weight has no effect on validation; remove it")
        return self
