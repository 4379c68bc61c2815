"""Counts kernel launches, and the times that the host would wait for the device."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Event(NamedTuple):
    operation: str
    place: str  # the innermost line outside torch and the simulator
    in_pass: bool  # forward or backward


class Ledger(NamedTuple):
    launches: Counter
    waits: Counter
    products: Counter  # of matrices, by dtype


_open = []
sync_debug = {"mode": 0}


@contextmanager
def recording():
    _open.append(Ledger(Counter(), Counter(), Counter()))
    try:
        yield _open[-1]
    finally:
        _open.pop()


@contextmanager
def paused():
    ledgers = _open.copy()
    _open.clear()
    try:
        yield
    finally:
        _open.extend(ledgers)


def note_launch(operation, count=1):
    for ledger in _open:
        ledger.launches[_event(operation)] += count


def note_wait(operation):
    if sync_debug["mode"]:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    for ledger in _open:
        ledger.waits[_event(operation)] += 1


def note_product(dtype):
    for ledger in _open:
        ledger.products[_event(str(dtype))] += 1


def _event(operation):
    place, in_pass, frame = "", torch._C._current_graph_task_id() >= 0, sys._getframe()
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if not (place or module.startswith(("torch", "triton", __package__))):
            place = f"{module}:{frame.f_lineno}"
        in_pass |= function in ("forward", "backward")
        frame = frame.f_back
    return Event(operation, place or "autograd", in_pass)
