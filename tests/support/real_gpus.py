"""Hides this machine's GPUs from the tests, and shows them again to a child process."""

import os

_VISIBLE, _REMEMBERED, _ALL = "CUDA_VISIBLE_DEVICES", "MOE_TRAIN_TEST_GPUS", "all"


def hide_gpus():
    """Call it before anything asks torch for a GPU, or imports Triton."""
    os.environ.setdefault(_REMEMBERED, os.environ.get(_VISIBLE, _ALL))  # a worker inherits it
    os.environ.update({_VISIBLE: "", "TRITON_INTERPRET": "1"})


def environment_with_gpus():
    """The environment, with the GPUs that the user's own shell has."""
    environment = dict(os.environ)
    del environment[_VISIBLE], environment["TRITON_INTERPRET"]
    visible = environment.pop(_REMEMBERED)
    return environment if visible == _ALL else environment | {_VISIBLE: visible}
