"""Runs a function on real ranks, forked from one process that has imported everything once."""

import io
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import torch

from moe_train.tools.local_ranks import PRELOAD
from tests.support.ports import reserved_port

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", *PRELOAD])


def start_ranks(size, function, *args):
    """Each rank's process, and the pipe that its outcome will come down."""
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
    }
    ranks = []
    for rank in range(size):
        receiver, sender = _context.Pipe(duplex=False)
        own = {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        process = _context.Process(target=_rank, args=(own, sender, function, args))
        process.start()
        sender.close()
        ranks.append((process, receiver))
    return ranks


def collect(ranks, timeout=120):
    """Each rank's return value. Raises with the traceback of the first rank that fails."""
    results, deadline = {}, time.monotonic() + timeout
    receivers = [receiver for _, receiver in ranks]
    try:
        while pending := [receiver for receiver in receivers if receiver not in results]:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"the ranks did not finish in {timeout} s"
            for receiver in ready:
                failure, value = torch.load(io.BytesIO(receiver.recv_bytes()), weights_only=False)
                assert not failure, f"rank {receivers.index(receiver)} failed:\n{failure}"
                results[receiver] = value
    finally:
        for process, receiver in ranks:
            process.kill()
            process.join()
            receiver.close()
    return [results[receiver] for receiver in receivers]


def run_ranks(size, function, *args):
    return collect(start_ranks(size, function, *args))


def _rank(environment, sender, function, args):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = None, function(*args)
    except BaseException:  # noqa: BLE001
        outcome = traceback.format_exc(), None
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    sender.send_bytes(buffer.getvalue())
    time.sleep(300)  # until all have reported: a rank that left early could break the others
