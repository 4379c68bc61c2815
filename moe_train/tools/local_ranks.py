"""Starts ranks on this machine, without a launcher."""

import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from moe_train.config.workload import Workload
from moe_train.engines.distributed.host import tune_process
from moe_train.engines.distributed.ranks import Ranks, join_ranks
from moe_train.errors import TrainingError, UserError
from moe_train.training.signals import StopRequest, exception_for, outliving_output

T = TypeVar("T")

PRELOAD = [
    "moe_train.training.run",
    "moe_train.engines.zero.engine",
    "moe_train.engines.zero.preload",
]


def run_on_ranks(workload: Workload, work: Callable[[Ranks], T]) -> T:
    """Call `work` on each of the workload's ranks, and return the first rank's result."""
    # Forked ranks share one set of imports. CUDA does not survive a fork.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    multiprocessing.set_forkserver_preload(PRELOAD)
    request = StopRequest()
    with tempfile.TemporaryDirectory() as folder, request.listening():
        arguments = (workload, work, dict(os.environ), Path(folder))
        strategy = workload.layout.describe(workload.config)
        processes = mp.start_processes(
            _run_rank, arguments, workload.layout.ranks, join=False, start_method=method
        )
        try:
            _wait_for(processes, request)
            result: T | Exception = pickle.loads(Path(folder, "result").read_bytes())
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            result = TrainingError(f"{strategy} did not finish: {str(error).strip()}")
        except FileNotFoundError:
            result = TrainingError(f"{strategy} was interrupted")
    if request.signal:
        raise exception_for(request.signal)
    if isinstance(result, Exception):
        raise result
    return result


def _wait_for(context: mp.ProcessContext, request: StopRequest) -> None:
    """Wait for the ranks. Pass a request to stop on, so that they save and none outlives us."""
    while not request.signal:
        if context.join(timeout=0.1):
            return
    for process in context.processes:
        with suppress(ProcessLookupError):  # it has ended already
            os.kill(process.pid, request.signal)
    while not context.join():
        pass


def _run_rank(
    rank: int,
    workload: Workload,
    work: Callable[[Ranks], Any],
    environment: dict[str, str],
    folder: Path,
) -> None:
    size = workload.layout.ranks
    timeout = workload.config.run.timeout
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    if size > 1:
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    tune_process(workload)
    store = dist.FileStore(str(folder / "store"), size)
    with outliving_output(), join_ranks(workload.layout, timeout, store) as ranks:
        try:
            result = work(ranks)
        except (UserError, TrainingError) as error:
            result = error
        if ranks.is_first:
            (folder / "result").write_bytes(pickle.dumps(result))
        ranks.max(0)  # no rank leaves while another still needs it
