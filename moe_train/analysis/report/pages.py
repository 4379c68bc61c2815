"""Renders a template into one HTML file."""

import math
from pathlib import Path
from typing import Any

import jinja2

from moe_train.errors import UserError
from moe_train.files import write_atomically


def check_name(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report's name must end in .html; got {path}")


def write_page(template: str, page: dict[str, Any], path: Path) -> Path:
    check_name(path)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _format_number
    html = environment.get_template(template).render(page)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A folder's name may hold bytes that are not UTF-8.
        write_atomically(path, html.encode(errors="backslashreplace").decode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    return path


def _format_number(value: float, spec: str) -> str:
    return "" if math.isnan(value) else format(value, spec)
