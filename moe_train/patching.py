"""Changes to a live object that last for one block of code."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow a method on one instance, or a function in a module, for a while."""
    own = vars(owner)
    previous = own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if previous is None:
            del own[name]
        else:
            own[name] = previous
