"""Code that a config names: a built-in kind by a short name, and any as `package.module:name`."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from moe_train.errors import UserError
from moe_train.trust import require_trust


class Seam(NamedTuple):
    base: str | None  # that each class must extend, or None if it takes functions
    built_in: Mapping[str, str] = {}

    def check(self, given: object) -> str:
        """Return a name that may be stored. From Python, the class or function itself will do."""
        name = _name_of(given)
        if isinstance(name, str) and (
            name in self.built_in or re.fullmatch(r"\w+(\.\w+)*:\w+", name)
        ):
            return next((short for short, path in self.built_in.items() if path == name), name)
        choices = f"choose from {', '.join(self.built_in)}, or " if self.built_in else ""
        kind = "Class" if self.base else "function"
        raise ValueError(f"{choices}name your own as package.module:{kind}; got {name!r}")

    def load(self, name: str, trusted: bool = False) -> Any:
        """Return what is named. Its module may lie in a run or an export only if `trusted`."""
        found = _imported(self.built_in.get(name, name), trusted)
        if self.base is None:
            if not callable(found):
                raise UserError(f"{name} must be a function")
        elif not (isinstance(found, type) and issubclass(found, _imported(self.base))):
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


def _name_of(given: object) -> object:
    """Return the name of a class, or of a function that its name leads back to."""
    if not (inspect.isclass(given) or inspect.isfunction(given)):
        return given
    name = f"{given.__module__}:{given.__qualname__}"
    at_name = getattr(sys.modules.get(given.__module__), given.__qualname__, None)
    return name if inspect.isclass(given) or at_name is given else given


def _imported(name: str, trusted: bool = False) -> Any:
    module_name, _, class_name = name.partition(":")
    try:
        module = sys.modules.get(module_name) or _import_module(module_name, trusted)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"cannot import {name}: {error}. Its module must be installed, on PYTHONPATH or "
            "in the working folder"
        ) from error
    if (found := getattr(module, class_name, None)) is None:
        place = getattr(module, "__file__", module_name)
        raise UserError(f"cannot import {name}: {place} has no {class_name}")
    return found


def _import_module(name: str, trusted: bool) -> ModuleType:
    """Import a module from an installed package, or else from the working folder."""
    package, *submodules = name.split(".")
    if "__main__" in submodules:
        raise UserError(f"importing {name} would run a program; move your code to another module")
    importlib.invalidate_caches()
    search_path = sys.path
    if package not in sys.modules and find_spec(package) is None:
        sys.path = [*search_path, str(Path.cwd())]
    try:
        for path in _files_of(name):
            require_trust(path, trusted)
        return importlib.import_module(name)
    finally:
        sys.path = search_path


def _files_of(module_name: str) -> Iterator[Path]:
    """Find, without running any, the files on `sys.path` that importing a module would run."""
    folders, parts = sys.path, module_name.split(".")
    for depth, part in enumerate(parts, 1):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin and ".".join(parts[:depth]) not in sys.modules:
            yield Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())
