"""Types a tree of settings, and turns what the schema rejects into one plain message."""

import reprlib
from collections.abc import Iterator
from difflib import get_close_matches
from types import NoneType
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from moe_train import limits
from moe_train.config.data import SourceConfig
from moe_train.config.fields import OnResume, Section
from moe_train.config.routing import ExtraLossConfig, GroupConfig
from moe_train.config.schema import Config
from moe_train.config.stages import StageConfig
from moe_train.config.training import CallbackConfig
from moe_train.config.tree import Tree
from moe_train.errors import UserError

# Keys that hold several sections, by number or by names of the user's choice.
NAMED_ENTRIES: dict[str, type[Section]] = {
    "data.train": SourceConfig,
    "data.val": SourceConfig,
    "model.moe.groups": GroupConfig,
    "balance.extra": ExtraLossConfig,
    "train.callbacks": CallbackConfig,
    "stages": StageConfig,
}

_QUOTER = reprlib.Repr()  # a value may be megabytes long
_QUOTER.maxstring = _QUOTER.maxother = 200


def validate(tree: Tree) -> Config:
    try:
        config = Config.model_validate(_without_nulls(tree, Config))
    except ValidationError as error:
        raise UserError(_explain(error.errors())) from error
    _check_limits(config)
    for stage in config.stages:
        try:
            validate(config.at(stage.step).model_dump(mode="json"))
        except UserError as error:
            raise UserError(f"in the stage at step {stage.step}, {error}") from error
    return config


def _check_limits(config: Config) -> None:
    model = config.model
    data = config.data
    routed = len(set(model.moe.layers or ())) or model.layers - model.moe.dense_layers
    sizes = {
        "model.layers": (model.layers, limits.LAYERS),
        "model.hidden_size": (model.hidden_size, limits.WIDTH),
        "model.heads": (model.heads, limits.WIDTH),
        "model.head_size": (model.head_size, limits.WIDTH),
        f"model.moe.experts times {routed:,} MoE layer(s)": (
            model.moe.experts * routed,
            limits.ROUTED_EXPERTS,
        ),
        "data.seq_len": (data.seq_len, limits.SEQUENCE_LENGTH),
        "data.vocab_size": (data.vocab_size * (data.tokenizer == "bpe"), limits.BPE_VOCABULARY),
    }
    for key, (size, limit) in sizes.items():
        if size > limit:
            raise UserError(f"{key} is {size:,}, over the limit of {limit:,}; lower it")


def schema_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key, sections included."""
    for name in section.model_fields:
        yield prefix + name
        if inner := _subsection(section, name):
            yield from schema_keys(inner, f"{prefix}{name}.")


def on_resume(key: str) -> OnResume:
    """Return the rule of a dotted key, or of the innermost section around it that has one."""
    section: type[Section] | None = Config
    parts = key.split(".")
    rule = None
    for number, part in enumerate(parts, 1):
        if section is None or part not in section.model_fields:
            break
        rule = _declared(section, part) or rule
        if (entry := NAMED_ENTRIES.get(".".join(parts[:number]))) and number < len(parts):
            rule = _declared(entry, parts[-1]) or rule
        section = _subsection(section, part)
    assert rule is not None, f"{key} does not declare whether a resume may change it"
    return rule


def _declared(section: type[Section], name: str) -> OnResume | None:
    marks = section.model_fields[name].metadata if name in section.model_fields else ()
    return next((mark for mark in marks if isinstance(mark, OnResume)), None)


def _subsection(section: type[Section], name: str) -> type[Section] | None:
    kind = section.model_fields[name].annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def _without_nulls(tree: Any, section: type[Section]) -> Any:
    """Drop each `null` that asks for a default. One that turns something off stays."""
    if not isinstance(tree, dict):
        return tree
    kept = {}
    for name, value in tree.items():
        if name in section.model_fields:
            inner = _subsection(section, name)
            field = section.model_fields[name]
            turns_off = NoneType in get_args(field.annotation) and field.default is not None
            if value is None and not turns_off:
                continue
            value = _without_nulls(value, inner) if inner else value
        kept[name] = value
    return kept


def _explain(errors: list[ErrorDetails]) -> str:
    # A misspelt key explains the errors that it causes.
    first = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    key = _key(first)
    given = _QUOTER.repr(first["input"])
    if first["type"] == "extra_forbidden":
        return _unknown_key(key, first["input"])
    if first["type"] == "value_error":
        cause = str(first["ctx"]["error"])
        return cause if not key or f"{key}." in cause else f"{key}: {cause}"
    if first["type"] == "missing":
        return f"{key} is missing"
    if first["type"] in ("model_type", "dict_type"):
        return f"{key} holds further keys, not the value {given}; write {key}.KEY=VALUE"
    wanted = dict.fromkeys(
        error["msg"].removeprefix("Input should be ").partition(", unable")[0]
        for error in errors
        if _key(error) == key
    )
    verb = "must be " if first["msg"].startswith("Input should be ") else "is invalid: "
    return f"{key} {verb}{' or '.join(wanted)}; got {given}"


def _key(error: ErrorDetails) -> str:
    """Return the error's dotted key, without pydantic's labels for the branches of a union."""
    parts = [str(part) for part in error["loc"]]
    if error["type"] != "extra_forbidden":
        parts = [part for part in parts if not part.endswith("]")]
    return ".".join(parts)


def _unknown_key(key: str, value: Any) -> str:
    while isinstance(value, dict) and value:  # a misspelt section: show the whole key
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    parent, _, name = key.rpartition(".")
    keys = list(schema_keys())
    for prefix, entry in NAMED_ENTRIES.items():
        if parent.startswith(f"{prefix}."):
            fields = entry.model_fields.items()
            keys = [f"{parent}.{field.alias or field_name}" for field_name, field in fields]
    similar = [known for known in keys if _is_near(name, known.rpartition(".")[2])]
    same = [known for known in similar if known.endswith(f".{name}")]
    for nearest in get_close_matches(key, same or similar, n=1, cutoff=0):
        return f"unknown key {key}; the nearest is {nearest}"
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == parent]
    if parent and siblings:
        return f"unknown key {key}; {parent} has {', '.join(siblings)}"
    return f"unknown key {key}; the sections are {', '.join(Config.model_fields)}"


def _is_near(name: str, known: str) -> bool:
    """Tell a slip of the pen, or a name that lacks its last word, from another name."""
    return known.startswith(f"{name}_") or bool(get_close_matches(name, [known], cutoff=0.75))
