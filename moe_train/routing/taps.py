"""Points inside a router at which a study may read a value, or put another in its place."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_train.patching import replaced

TOP_K_CALLS = torch.topk, Tensor.topk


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


class CallTap(TorchFunctionMode):
    """Stands in for the taps that a transformers router lacks: it sees a module's torch calls."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def inside(self) -> AbstractContextManager[None]:
        """Return a context in which the torch calls of the module's `forward` go through `call`."""
        forward = self.module.forward

        def tapped(*args: Any, **kwargs: Any) -> Any:
            return self.around(partial(forward, *args, **kwargs))

        return replaced(self.module, "forward", tapped)

    def around(self, forward: Callable[[], Any]) -> Any:
        """Run one forward pass of the module."""
        with self:
            return forward()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of one torch call, or another in its place."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})
