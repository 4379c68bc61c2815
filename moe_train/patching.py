"""The last resort, for a library that has no hook for the job. It has five uses.

- Engines gather sharded weights only inside the `forward` of the module that they wrap, which may
  be a user's. So a loss runs in its place.
- DeepSpeed clears its gradients only by stepping, and cannot be told to skip the update.
- DeepSpeed makes process groups without a timeout, so torch's default becomes `run.timeout`.
- transformers cannot tell that a model is sharded by us, and lm-eval calls its `generate`. So that
  is bound to `synced_gpus=True`.
- lm-eval always runs git and pip, for a record that is not kept.
"""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow a method on one instance, or a name in a module, for a while."""
    attributes = vars(owner)
    existed, previous = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if existed:
            attributes[name] = previous
        else:
            del attributes[name]
