"""Points inside a router at which a study may read a value, or put another in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


class Tap:
    def __init__(self) -> None:
        self.hooks: list[Callable[..., Tensor]] = []

    def __call__(self, value: Tensor, *context: Any) -> Tensor:
        for hook in self.hooks:
            value = hook(value, *context)
        return value

    @contextmanager
    def hooked(self, hook: Callable[..., Tensor]) -> Iterator[None]:
        self.hooks.append(hook)
        try:
            yield
        finally:
            self.hooks.remove(hook)
