"""What a replay cannot see of a model: its hooks, and the Python objects that its code reads."""

import operator
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from moe_train.offload.lender import lender_of
from moe_train.routing.taps import Tap

# The packages whose hooks and methods do nothing in a decoding step but compute.
_KNOWN_PACKAGES = "moe_train", "moe_train_kernels", "transformers"
_READ_IN_FORWARD = "_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks"
_BOOKKEEPING = vars(nn.Module()).keys() - {*_READ_IN_FORWARD, "training"}
_GLOBAL_HOOKS = torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


def why_python_must_run(model: nn.Module, device: torch.device) -> str | None:
    """Return what a replay would leave out, if a step of this model does more than compute."""
    if device.type not in ("cpu", "cuda"):
        return f"the device is {device.type}"
    lender = lender_of(model)
    if lender and lender.offload != "none":
        return "weights are offloaded"
    if any(_GLOBAL_HOOKS):
        return "all modules have a hook"
    for name, module in model.named_modules():
        if module._compiled_call_impl:
            return f"{name or 'the model'} is compiled"
        if getattr(module, "contexts", None):
            return f"the routing of {name} is being observed"
        for hook in _hooks_of(module):
            if (package := _package_of(hook)) not in _KNOWN_PACKAGES:
                return f"{name or 'the model'} has a hook from {package}"
    return None


def _hooks_of(module: nn.Module) -> Iterator[Callable[..., Any]]:
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()
    for name, value in vars(module).items():
        if name == "forward":
            yield value
        elif isinstance(value, Tap):
            yield from value.hooks


def _package_of(hook: Callable[..., Any]) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    # Its code's own module, since `functools.wraps` gives a wrapper the name of another.
    name = getattr(hook, "__globals__", {}).get("__name__", type(hook).__module__)
    return str(name).partition(".")[0]


class Snapshot:
    """Tells whether a model's attributes, hooks, settings and tensors are still the same objects.

    A tensor's values may change, since a replay reads them where they lie.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._take()

    def is_current(self) -> bool:
        if self._is_untouched():
            return True
        # A list or a dict may only have given way to another with the same items.
        sizes, contents, addresses = self._sizes, self._contents, self._addresses
        self._take()
        return (
            (sizes, addresses) == (self._sizes, self._addresses)
            and len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
        )

    def _is_untouched(self) -> bool:
        """Look at every object again, which runs no Python for each module."""
        return (
            list(map(len, self._views)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._filled), self._objects))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def _take(self) -> None:
        modules = list(self._model.modules())
        configs = {id(x.config): x.config for x in modules if "config" in vars(x)}
        self._views: list[Collection[Any]] = [hooks.values() for hooks in _GLOBAL_HOOKS]
        self._contents: list[Any] = [*chain.from_iterable(self._views)]
        for owner in (*modules, *configs.values()):
            attributes = getattr(owner, "__dict__", {})
            self._views.append(attributes.values())
            for name, value in attributes.items():
                if name in _BOOKKEEPING:
                    continue
                items = _items_of(value)
                if items is None:
                    self._contents.append(value)
                else:
                    self._views.append(items)
                    self._contents += items
        self._sizes = list(map(len, self._views))
        self._filled = [view for view in self._views if view]
        self._objects = list(chain.from_iterable(self._filled))
        self._tensors = [*self._model.parameters(), *self._model.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))


def _items_of(attribute: object) -> Collection[Any] | None:
    """Return a live view of what a container holds, or None for any other object."""
    if isinstance(attribute, dict):
        return attribute.values()
    if isinstance(attribute, Tap):
        return attribute.hooks
    return attribute if isinstance(attribute, list) else None
