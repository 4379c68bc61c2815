"""Runs the one-process trial, and each layout's against it."""

import logging
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from moe_train.config.layout import Layout
from moe_train.config.workload import Workload
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.tools.local_ranks import run_on_ranks
from moe_train.tools.verify.report import StepDifference
from moe_train.tools.verify.trial import Recorded, Trial
from moe_train.tracking.notices import showing_notices
from moe_train.training.build import build_parts
from moe_train.training.plan import ModelPlan, complete_plan

logger = logging.getLogger(__name__)


def compare_layouts(plans: dict[str, ModelPlan], steps: int) -> dict[str, list[StepDifference]]:
    gpus = torch.cuda.device_count()
    needed = max(plan.workload.layout.ranks for plan in plans.values())
    on_cpu = {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"} if gpus < needed else {}
    references: dict[str, tuple[Path, list[Recorded]]] = {}
    found = {}
    with showing_notices(), patch.dict(os.environ, on_cpu), tempfile.TemporaryDirectory() as root:
        if 0 < gpus < needed:
            logger.warning(
                "%d ranks need more than the %d GPU(s) here; using the CPU", needed, gpus
            )
        for name, plan in plans.items():
            # Here, where its progress and its errors show once.
            build_parts(complete_plan(plan), local_device())
            alone = _on_one_process(plan)
            # Layouts share a reference, unless a DeepSpeed file has changed the config.
            if (key := alone.config.model_dump_json()) not in references:
                logger.info("running on one process")
                scratch = Path(root, str(len(references)))
                recorded = run_on_ranks(alone.workload, partial(_record, alone, scratch, steps))
                references[key] = scratch, recorded
            logger.info("running on %s", name)
            found[name] = run_on_ranks(plan.workload, partial(_compare, plan, *references[key]))
    return found


def _on_one_process(plan: ModelPlan) -> ModelPlan:
    """Return the plan without parallelism, and without gradient accumulation."""
    config = plan.config.model_copy(deep=True)
    config.train.expert_parallel = config.train.sequence_parallel = 1
    config.train.micro_batch_size = config.train.batch_size
    return replace(plan, workload=Workload.of(config, Layout(1)))


def _record(plan: ModelPlan, scratch: Path, steps: int, ranks: Ranks) -> list[Recorded]:
    with Watchdog(ranks.rank, ranks.size, plan.config.run.timeout):
        return Trial(complete_plan(plan, ranks), ranks, scratch).record(steps)


def _compare(
    plan: ModelPlan, scratch: Path, recorded: list[Recorded], ranks: Ranks
) -> list[StepDifference]:
    with Watchdog(ranks.rank, ranks.size, plan.config.run.timeout):
        return Trial(complete_plan(plan, ranks), ranks, scratch).compare(recorded)
