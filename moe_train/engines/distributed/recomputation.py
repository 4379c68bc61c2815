"""Lets a block that is recomputed in backward reuse what its forward pass worked out."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_current: ContextVar["_Pass | None"] = ContextVar("pass", default=None)


def once(work: Callable[[], T]) -> T:
    """Do the work, unless a block that is checkpointed with `remembering` is being recomputed."""
    if (memory := _current.get()) is None:
        return work()
    if memory.calls == len(memory.results):
        memory.results.append(work())
    result: T = memory.results[memory.calls]
    memory.calls += 1
    return result


def remembering() -> tuple["_Pass", "_Pass"]:
    """Return the two contexts that torch's `checkpoint` asks of its `context_fn`."""
    shared = _Pass()
    return shared, shared


class _Pass:
    def __init__(self) -> None:
        self.results: list[Any] = []

    def __enter__(self) -> None:
        self.calls = 0
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
