"""Tells what a module's hooks do, for code that computes a module's result without calling it."""

from collections.abc import Callable
from weakref import WeakSet

from torch import nn

_notices: WeakSet[Callable[..., None]] = WeakSet()


def is_customised(module: nn.Module) -> bool:
    """Return whether calling a module does more than its class's `forward`, as by a hook."""
    return bool(module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module))


def notice(action: Callable[[], None]) -> Callable[..., None]:
    """Return a hook that needs only to know of each pass. A replayed pass calls it too."""

    def hook(*_: object) -> None:
        action()

    _notices.add(hook)
    return hook


def notices_of(model: nn.Module) -> list[Callable[[], None]]:
    """Return a model's hooks that are from `notice`."""
    return [
        hook
        for module in model.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if hook in _notices
    ]
