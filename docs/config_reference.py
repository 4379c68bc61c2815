"""Writes config-reference.md from the schema: `python docs/config_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from moe_train.config.data import SourceConfig
from moe_train.config.fields import Section
from moe_train.config.routing import GroupConfig
from moe_train.config.schema import Config

PAGE = Path(__file__).with_name("config-reference.md")
HEADER = "| Key | Default | Meaning |\n|---|---|---|"


def page() -> str:
    parts = [
        "# Config reference",
        "Generated from the schema by `python docs/config_reference.py`. A preset may set other "
        "values.",
    ]
    for name, section in Config().__dict__.items():
        parts += [f"## {name}", "\n".join([HEADER, *rows(type(section), f"{name}.")])]
    parts += ["## A source in data.train or data.val", "\n".join([HEADER, *rows(SourceConfig)])]
    parts += ["## A group in model.moe.groups", "\n".join([HEADER, *rows(GroupConfig)])]
    return "\n\n".join(parts) + "\n"


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from rows(kind, f"{prefix}{name}.")
            continue
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        options = f" One of {', '.join(map(code, choices))}." if len(choices) > 1 else ""
        yield f"| `{prefix}{name}` | {code(default)} | {field.description}{options} |"


def code(value: Any) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
