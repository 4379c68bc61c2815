"""Train Mixture-of-Experts language models, and see their routing.

`__init__.pyi` lists the whole public interface. Each name loads on first use, for a quick import.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
