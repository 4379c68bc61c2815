"""Writes config-reference.md from the schema: `python docs/config_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from moe_train.config.fields import Section
from moe_train.config.schema import Config
from moe_train.config.validation import NAMED_ENTRIES, on_resume

PAGE = Path(__file__).with_name("config-reference.md")
HEADER = "| Key | Default | On resume | Meaning |\n|---|---|---|---|"


def page() -> str:
    parts = [
        "# Config reference",
        "Look up any config key, its default and its meaning. A preset may set other values. "
        "This page is generated from the schema by `python docs/config_reference.py`.",
        "On a [resume](run-folder.md#resuming), a `fixed` key must keep its value, and a `free` "
        "one may change. A key marked `steers` may change too, but it alters the course of "
        "training: steps that are then repeated come out differently, and go to a new MLflow run. "
        "No change may alter the training data's tokens.",
    ]
    for name, section in Config().__dict__.items():
        if isinstance(section, Section):
            parts += [f"## {name}", "\n".join([HEADER, *rows(type(section), f"{name}.")])]
    entries = {
        "A source in data.train or data.val": "data.train",
        "A group in model.moe.groups": "model.moe.groups",
        "A loss in balance.extra": "balance.extra",
        "A callback in train.callbacks": "train.callbacks",
        "A stage in stages": "stages",
    }
    for title, key in entries.items():
        parts += [f"## {title}", "\n".join([HEADER, *rows(NAMED_ENTRIES[key], "", f"{key}.NAME.")])]
    return "\n\n".join(parts) + "\n"


def rows(section: type[Section], prefix: str, within: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from rows(kind, f"{prefix}{name}.")
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        options = f" One of {', '.join(map(code, choices))}." if len(choices) > 1 else ""
        key, rule = prefix + (field.alias or name), on_resume(within + prefix + name).value
        yield f"| `{key}` | {code(default)} | {rule} | {field.description}{options} |"


def code(value: Any) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
