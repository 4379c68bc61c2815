"""Runs the one-process trial, and each layout's against it."""

import logging
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from moe_train.config.layout import Layout
from moe_train.config.workload import Workload
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.progress import progress
from moe_train.tools.local_ranks import run_on_ranks
from moe_train.tools.verify.report import StepDifference
from moe_train.tools.verify.trial import RecordedStep, Trial
from moe_train.tracking.notices import showing_notices
from moe_train.training.build import build_parts
from moe_train.training.plan import ModelPlan, complete_plan

logger = logging.getLogger(__name__)


class _Reference(NamedTuple):
    scratch: Path
    recorded: list[RecordedStep]


def compare_layouts(plans: dict[str, ModelPlan], steps: int) -> dict[str, list[StepDifference]]:
    """Return, for each named plan, how each of its first steps differs from one process's."""
    gpus = torch.cuda.device_count()
    ranks = max(plan.workload.layout.ranks for plan in plans.values())
    on_cpu = {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"} if gpus < ranks else {}
    # Layouts share a reference, unless a DeepSpeed file has changed the config.
    references: dict[str, _Reference] = {}
    differences = {}
    with showing_notices(), patch.dict(os.environ, on_cpu), tempfile.TemporaryDirectory() as root:
        if 0 < gpus < ranks:
            logger.warning("%d ranks need more than the %d GPU(s) here; using the CPU", ranks, gpus)
        for name, plan in plans.items():
            # The ranks do this again, but here its progress and its errors show once.
            build_parts(complete_plan(plan), Ranks(local_device()))
            alone = _on_one_process(plan)
            key = alone.config.model_dump_json()
            if key not in references:
                scratch = Path(root, str(len(references)))
                with progress("running on one process"):
                    recorded = run_on_ranks(alone.workload, partial(_record, alone, scratch, steps))
                references[key] = _Reference(scratch, recorded)
            compare = partial(_compare, plan, references[key])
            with progress(f"running on {name}"):
                differences[name] = run_on_ranks(plan.workload, compare)
    return differences


def _on_one_process(plan: ModelPlan) -> ModelPlan:
    """Return the plan without parallelism, and without gradient accumulation."""
    config = plan.config.model_copy(deep=True)
    config.train.expert_parallel = 1
    config.train.sequence_parallel = 1
    config.train.micro_batch_size = config.train.batch_size
    return replace(plan, workload=Workload.of(config, Layout(1)))


def _record(plan: ModelPlan, scratch: Path, steps: int, ranks: Ranks) -> list[RecordedStep]:
    with Watchdog(ranks.rank, ranks.size, plan.config.run.timeout):
        return Trial(complete_plan(plan, ranks), ranks, scratch).record(steps)


def _compare(plan: ModelPlan, reference: _Reference, ranks: Ranks) -> list[StepDifference]:
    with Watchdog(ranks.rank, ranks.size, plan.config.run.timeout):
        trial = Trial(complete_plan(plan, ranks), ranks, reference.scratch)
        return trial.compare(reference.recorded)
