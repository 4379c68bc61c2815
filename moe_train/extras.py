"""Libraries that only one feature needs."""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

from moe_train.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs the {extra} extra ({error}). In the clone, run: pip install '.[{extra}]'"
        ) from error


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
