"""Lets a block that is recomputed in backward reuse what its forward pass worked out."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_current: ContextVar["_Pass | None"] = ContextVar("pass", default=None)


def once(work: Callable[[], T]) -> T:
    """Inside a block that is checkpointed with `remembering`, a recomputation skips the work."""
    if (own := _current.get()) is None:
        return work()
    if own.calls == len(own.results):
        own.results.append(work())
    result: T = own.results[own.calls]
    own.calls += 1
    return result


def remembering() -> tuple["_Pass", "_Pass"]:
    """The `context_fn` of torch's `checkpoint`."""
    shared = _Pass()
    return shared, shared


class _Pass:
    def __init__(self) -> None:
        self.results: list[Any] = []

    def __enter__(self) -> None:
        self.calls, self._token = 0, _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
