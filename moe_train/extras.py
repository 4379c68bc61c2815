"""Libraries that only one feature needs."""

import importlib
from typing import Any

from moe_train.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs the {extra} extra ({error}). In the clone, run: pip install '.[{extra}]'"
        ) from error
