"""Train Mixture-of-Experts language models, and see their routing.

`__init__.pyi` lists the whole public interface. Each name loads on first use, for a quick import.
"""

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_unused_names = set(__all__)


def __getattr__(name: str) -> object:
    if name not in _unused_names:
        return _load(name)
    from moe_train.startup import importing

    with importing():
        value = _load(name)
    _unused_names.discard(name)
    return value
