"""Classes that a config names: built-in ones by a short name, and any as `package.module:Class`."""

import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.errors import UserError


class Seam(NamedTuple):
    base: str  # that each class must extend
    built_in: Mapping[str, str] = {}

    def check(self, given: object) -> str:
        """A name that may be stored. From Python, the class itself will do."""
        name = f"{given.__module__}:{given.__qualname__}" if isinstance(given, type) else given
        if isinstance(name, str) and (
            name in self.built_in or re.fullmatch(r"\w+(\.\w+)*:\w+", name)
        ):
            return next((short for short, path in self.built_in.items() if path == name), name)
        choices = f"choose from {', '.join(self.built_in)}, or " if self.built_in else ""
        raise ValueError(f"{choices}name your own as package.module:Class; got {name!r}")

    def load(self, name: str) -> Any:
        found = _imported(self.built_in.get(name, name))
        if not (isinstance(found, type) and issubclass(found, _imported(self.base))):
            raise UserError(f"{name} must be a subclass of {self.base.replace(':', '.')}")
        return found

    def build(self, name: str, *ours: Any, **arguments: Any) -> Any:
        """An instance. `arguments` are those that the config gives it."""
        signature = inspect.signature(kind := self.load(name))
        try:
            signature.bind_partial(*ours, **arguments)  # first, so as to name a misspelt one
            signature.bind(*ours, **arguments)
        except TypeError as error:
            first = f"{len(ours)} arguments of moe-train's and " if ours else ""
            raise UserError(
                f"{name} cannot be built with {first}the args given: {error}"
            ) from error
        return kind(*ours, **arguments)


def _imported(name: str) -> Any:
    """From an installed package, or else from the working folder."""
    module_name, _, class_name = name.partition(":")
    if (module := sys.modules.get(module_name)) is None:
        search_path, sys.path = sys.path, [*sys.path, str(Path.cwd())]
        try:
            importlib.invalidate_caches()
            module = importlib.import_module(module_name)
        except (ImportError, SyntaxError) as error:
            raise UserError(
                f"cannot import {name}: {error}. Its module must be installed, on PYTHONPATH or "
                "in the working folder"
            ) from error
        finally:
            sys.path = search_path
    if (found := getattr(module, class_name, None)) is None:
        place = getattr(module, "__file__", module_name)
        raise UserError(f"cannot import {name}: {place} has no {class_name}")
    return found
