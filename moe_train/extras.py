"""Libraries that only one feature needs."""

import importlib
import logging
import sys
from importlib import metadata
from types import ModuleType
from typing import Any

from moe_train.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing_extra("this", extra, error) from error


def require_extra(extra: str, needed_by: str) -> None:
    """Refuse to go on without the package of an extra's name, and do not import it."""
    try:
        metadata.version(extra)  # `find_spec` would take a folder of W&B's logs for its package
    except metadata.PackageNotFoundError as error:
        raise _missing_extra(needed_by, extra, error) from error


def _missing_extra(needed_by: str, extra: str, error: ImportError) -> UserError:
    return UserError(
        f"{needed_by} needs the {extra} extra ({error}). In the clone, run: "
        f"pip install '.[{extra}]'"
    )


def load_bitsandbytes() -> None:
    """Import bitsandbytes, which on some CPUs would fetch and run a kernel from the hub.

    It has no switch for that, so the package that fetches is hidden from it meanwhile.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would say so
    fetcher = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": fetcher} if fetcher else {})
