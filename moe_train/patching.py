"""The last resort, for a library that has no hook for the job. It has three uses.

- Engines gather sharded weights only inside the `forward` of the module that they wrap, which may
  be a user's. So a loss runs in its place.
- DeepSpeed clears its gradients only by stepping, and cannot be told to skip the update.
- lm-eval always runs git and pip, for a record that is not kept.
"""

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
