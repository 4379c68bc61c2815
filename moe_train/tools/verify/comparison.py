"""Runs the one-process trial, and each layout's against it."""

import logging
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from moe_train.config.batching import Batching
from moe_train.config.layout import Layout
from moe_train.config.workload import Workload
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.tools.local_ranks import run_on_ranks
from moe_train.tools.verify.report import StepDifference
from moe_train.tools.verify.trial import Recorded, Trial
from moe_train.tracking.notices import showing_notices
from moe_train.training.setup.inputs import prepare_inputs
from moe_train.training.setup.origin import Origin

logger = logging.getLogger(__name__)


def compare_layouts(
    workloads: dict[str, Workload], origin: Origin, steps: int
) -> dict[str, list[StepDifference]]:
    gpus, needed = (
        torch.cuda.device_count(),
        max(workload.layout.ranks for workload in workloads.values()),
    )
    on_cpu = {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"} if gpus < needed else {}
    references: dict[str, tuple[Path, list[Recorded]]] = {}
    found = {}
    with showing_notices(), patch.dict(os.environ, on_cpu), tempfile.TemporaryDirectory() as root:
        if 0 < gpus < needed:
            logger.warning(
                "%d ranks need more than the %d GPU(s) here; using the CPU", needed, gpus
            )
        for name, workload in workloads.items():
            prepare_inputs(workload, origin)  # here, where its progress and its errors show once
            alone = _on_one_process(workload)
            # Layouts share a reference, unless a DeepSpeed file has changed the config.
            if (key := alone.config.model_dump_json()) not in references:
                logger.info("running on one process")
                scratch = Path(root, str(len(references)))
                recorded = run_on_ranks(alone, partial(_record, alone, origin, scratch, steps))
                references[key] = scratch, recorded
            logger.info("running on %s", name)
            found[name] = run_on_ranks(
                workload, partial(_compare, workload, origin, *references[key])
            )
    return found


def _on_one_process(workload: Workload) -> Workload:
    """With no accumulation either."""
    config = workload.config.model_copy(deep=True)
    config.train.expert_parallel = config.train.sequence_parallel = 1
    return Workload(workload.name, config, Layout(1), Batching(1, config.train.batch_size, 1))


def _record(
    workload: Workload, origin: Origin, scratch: Path, steps: int, ranks: Ranks
) -> list[Recorded]:
    with Watchdog(ranks.rank, ranks.size, workload.config.run.timeout):
        return Trial(workload, origin, ranks, scratch).record(steps)


def _compare(
    workload: Workload, origin: Origin, scratch: Path, recorded: list[Recorded], ranks: Ranks
) -> list[StepDifference]:
    with Watchdog(ranks.rank, ranks.size, workload.config.run.timeout):
        return Trial(workload, origin, ranks, scratch).compare(recorded)
