"""Users' own classes, which a config names as `package.module:Class`."""

import importlib
import re
import sys
from pathlib import Path
from typing import TypeVar

from moe_train.errors import UserError

T = TypeVar("T")


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def load_plugin(name: str, base: type[T]) -> type[T]:
    """From an installed package, or else from the working folder."""
    module_name, _, class_name = name.partition(":")
    search_path, sys.path = sys.path, [*sys.path, str(Path.cwd())]
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"cannot import {name}: {error}. Its module must be installed, on PYTHONPATH or in "
            "the working folder"
        ) from error
    finally:
        sys.path = search_path
    found = getattr(module, class_name, None)
    if found is None:
        raise UserError(f"cannot import {name}: {module.__file__} has no {class_name}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} must be a subclass of moe_train.{base.__name__}")
    return found
