"""Trains one trial in processes of its own, so that the sweep outlives whatever befalls it."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import TrainingError, UserError
from moe_train.files import writing
from moe_train.tools.local_ranks import run_on_ranks
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.tools.sweep.space import Point
from moe_train.tracking.status import Status
from moe_train.training.callbacks.callback import Callback
from moe_train.training.request import Request
from moe_train.training.run import run_training

Callbacks = Mapping[str, Callback]


def run_trial(plan: SweepPlan, point: Point, seed: int, callbacks: Callbacks) -> str | None:
    """Train or resume a trial, unless it has finished. Return why it failed, if it did."""
    folder = RunFolder(plan.trial_folder(point, seed))
    try:
        if (status := Status.of(folder)) and status.outcome == "finished":
            return None
        request = plan.trial_request(point, seed)
        workload = request.draft
        with writing(folder.path):
            folder.path.mkdir(exist_ok=True)
        run_on_ranks(workload, partial(_train, request, folder.path / "console.log", callbacks))
    except (UserError, TrainingError) as error:
        return str(error).strip().rpartition("\n")[2]
    return None


def _train(request: Request, log: Path, callbacks: Callbacks, ranks: Ranks) -> None:
    with writing(log), log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    run_training(request, callbacks)
