"""Checks that DeepSpeed loads and that ranks can talk, and measures how fast they do."""

import importlib
import os
from collections.abc import Iterator
from functools import partial

import torch

from moe_train.config.layout import Layout, launched_layout
from moe_train.engines.distributed.ranks import Ranks, join_ranks, local_device
from moe_train.errors import TrainingError, UserError, first_line
from moe_train.tools.doctor.finding import Finding
from moe_train.tools.local_ranks import run_on_ranks
from moe_train.training.request import read_request
from moe_train_kernels.machine import seconds

_TIMEOUT = 40
_BYTES = {"cpu": 2**24, "cuda": 2**28}
_FIXES = {
    "cpu": "name the network interface in GLOO_SOCKET_IFNAME, and open the ports between nodes",
    "cuda": "NCCL_DEBUG=INFO shows why. In a container, pass --ipc=host; between nodes, set "
    "NCCL_SOCKET_IFNAME; for a hang on one node, try NCCL_P2P_DISABLE=1",
}


def engines() -> Iterator[Finding]:
    os.environ.setdefault("DS_ACCELERATOR", local_device().type)
    try:
        importlib.import_module("moe_train.engines.zero.engine")
        yield Finding("ranks", "DeepSpeed", "loads")
    except Exception as error:  # noqa: BLE001  (it probes the CUDA toolkit, and raises its own)
        fix = "reinstall DeepSpeed, and set CUDA_HOME if it asks. DDP and --fsdp do not need it"
        yield Finding("ranks", "DeepSpeed", first_line(error), fix)


def bandwidth(size: int | None) -> Finding:
    """Time an all-reduce between a launcher's ranks, or else between `size` new ones."""
    device_type = local_device().type
    launched = launched_layout(None, False).ranks
    if launched > 1 and size not in (None, launched):
        raise UserError(f"the launcher has started {launched} ranks, not {size}")
    size = launched if launched > 1 else size or torch.cuda.device_count() or 2
    subject = f"{size} on {'NCCL' if device_type == 'cuda' else 'gloo'}"
    if size == 1:
        return Finding("ranks", subject, "has no other to talk to")
    try:
        if launched > 1:
            with join_ranks(Layout(size), _TIMEOUT) as ranks:
                rate = _all_reduce_rate(ranks)
        else:
            settings = f"run.timeout={_TIMEOUT}", f"train.batch_size={size}"
            rate = run_on_ranks(read_request({}, settings, Layout(size)).draft, _all_reduce_rate)
    except RuntimeError as error:
        return Finding("ranks", subject, str(error).strip().splitlines()[-1], _FIXES[device_type])
    return Finding("ranks", subject, f"all-reduce at a bus bandwidth of {rate / 1e9:.3g} GB/s")


def _all_reduce_rate(ranks: Ranks) -> float:
    """Return the bytes a second on each rank's link, as NCCL's own benchmark counts them."""
    size = _BYTES[ranks.device.type]
    values = torch.full((size // 4,), ranks.rank + 1.0, device=ranks.device)
    if not (ranks.sum(values) == ranks.size * (ranks.size + 1) / 2).all():
        raise TrainingError("an all-reduce gave a wrong sum")
    best = min(seconds(partial(ranks.sum, values), ranks.device) for _ in range(3))
    return 2 * (ranks.size - 1) / ranks.size * size / best
