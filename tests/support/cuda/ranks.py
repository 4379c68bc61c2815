"""Runs a function on ranks that each have a simulated GPU."""

import os
import sys
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch

from moe_train.tools.local_ranks import PRELOAD
from tests.support.ranks import collect, start_ranks

# The device must exist before torch is imported, so these ranks have a server of their own.
_server = forkserver.ForkServer()
_server.set_forkserver_preload(["tests.support.cuda.install", "pytest", *PRELOAD])


def require_cpu_build():
    if torch.version.cuda:
        pytest.skip("the simulated GPU needs a CPU build of torch")


def on_gpus(size, function, *args, timeout=300):
    """Each rank's return value, which must hold no tensor on the device."""
    require_cpu_build()
    environment = {
        "CUDA_VISIBLE_DEVICES": "0",
        "DS_ACCELERATOR": "cuda",
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
    ):
        ranks = start_ranks(size, _on_own_gpu, function, *args)
    return collect(ranks, timeout)


def on_gpu(function, *args, **options):
    return on_gpus(1, function, *args, **options)[0]


def _on_own_gpu(function, *args):
    os.environ["LOCAL_RANK"] = "0"
    return function(*args)
