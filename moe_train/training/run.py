"""A run from start to end: plan it, build it, record it in its folder, train, and report."""

import logging
import shlex
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_train.engines.distributed.host import return_large_blocks, tune_allocator, tune_process
from moe_train.engines.distributed.ranks import Ranks, join_ranks
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.errors import first_line
from moe_train.memory.fitting import fit_workload
from moe_train.tracking.console import Console
from moe_train.tracking.feed import feeding
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.provenance import provenance
from moe_train.tracking.status import Outcome, Status
from moe_train.tracking.trackers import chosen_trackers
from moe_train.training.build import RunParts, build_parts, build_trainer
from moe_train.training.callbacks.callback import Callback
from moe_train.training.out_of_memory import advising_on_memory
from moe_train.training.plan import RunPlan, resolve
from moe_train.training.request import Request
from moe_train.training.run_dir.claim import check_shared, claim_folder
from moe_train.training.run_dir.fork import copy_parent
from moe_train.training.run_dir.original import OriginalKeeper
from moe_train.training.run_dir.record import keys_left_open, record_start
from moe_train.training.run_dir.resume import why_finished
from moe_train.training.run_dir.room import check_room
from moe_train.training.signals import exception_for
from moe_train.training.summaries import print_end
from moe_train.training.trainer import Trainer

logger = logging.getLogger(__name__)


class RunResult(NamedTuple):
    dir: Path
    step: int
    metrics: dict[str, float]  # each one's last value


def run_training(request: Request, callbacks: Mapping[str, Callback] = {}) -> RunResult:
    """Carry out a request on this rank, with these callbacks beside its config's."""
    draft = request.draft
    tune_process(draft)
    return_large_blocks()  # until the model is known
    with ExitStack() as held:
        held.enter_context(showing_notices())
        ranks = held.enter_context(join_ranks(draft.layout, draft.config.run.timeout))
        console = Console(quiet=not ranks.is_first)

        plan = resolve(request, ranks)
        checkpoint = plan.continued_checkpoint
        if checkpoint and (reason := why_finished(checkpoint, plan.config, plan.steps)):
            return _leave_finished(_claim(plan, ranks, held), reason, ranks, console)

        tune_allocator(plan.workload)
        parts = build_parts(plan, ranks)
        plan = replace(plan, workload=fit_workload(plan.workload, parts.model, ranks))
        held.enter_context(advising_on_memory(plan, parts.model, ranks.device))
        plan = _claim(plan, ranks, held)
        original = _begin_original(plan, parts, ranks, held)

        # The watchdog stops before `held` closes, since waiting for a tracker is no stall.
        with Watchdog(ranks.rank, ranks.size, plan.config.run.timeout) as watchdog:
            trainer = build_trainer(plan, parts, original, ranks, callbacks, console, watchdog)
            ranks.on_first(partial(_write_start, plan, ranks))  # the first write that stays
            held.enter_context(_tracking(plan, ranks, console))
            return _train(trainer, plan)


def _claim(plan: RunPlan, ranks: Ranks, held: ExitStack) -> RunPlan:
    """Lock the plan's folder, or else a new one, and return the plan with that folder."""
    name = plan.request.layers.default_name(plan.config)
    folder = ranks.on_first(partial(claim_folder, plan.config, plan.start, name, held))
    ranks.on_each(partial(check_shared, folder))
    return plan if plan.config.run.dir else plan.in_folder(folder)


def _begin_original(
    plan: RunPlan, parts: RunParts, ranks: Ranks, held: ExitStack
) -> OriginalKeeper:
    """Start to give the run its pretrained model's files, unless the disk is too small for it."""
    original = OriginalKeeper(plan.folder, parts.model, parts.weights, ranks)
    to_copy = original.prepare(held)
    ranks.on_first(partial(check_room, plan, parts.model, original.unchanged, to_copy))
    original.start_copying()
    return original


def _write_start(plan: RunPlan, ranks: Ranks) -> None:
    """Record in the run folder what is about to run there."""
    workload = plan.workload
    checkpoint = plan.continued_checkpoint
    resumed = checkpoint if plan.start.kind == "resume" else None
    engine = workload.layout.describe(plan.config)
    record_start(
        plan.folder,
        plan.config,
        resumed_step=resumed.manifest.step if resumed else None,
        facts={"engine": engine, "ranks": str(ranks.size), **provenance()},
        deepspeed=workload.deepspeed_settings(on_gpu=ranks.device.type == "cuda"),
        left_open=keys_left_open(plan.request.draft.config, plan.config),
    )
    if checkpoint and plan.start.kind == "fork":
        copy_parent(plan.folder, checkpoint, plan.config)


@contextmanager
def _tracking(plan: RunPlan, ranks: Ranks, console: Console) -> Iterator[None]:
    """Send the run to its trackers meanwhile, from the first rank."""
    with ExitStack() as feeds:
        for tracker in chosen_trackers(plan.config.log) if ranks.is_first else ():
            feeds.enter_context(feeding(tracker, plan.folder, plan.config, console))
        yield


def _train(trainer: Trainer, plan: RunPlan) -> RunResult:
    """Train until the run is finished, stopped or has failed, and record which."""
    ranks = trainer.ranks

    def conclude(outcome: Outcome, reason: str | None) -> None:
        if ranks.is_first:
            _conclude(plan, trainer.status, outcome, reason, trainer.console)

    try:
        signal_number = trainer.train()
    except Exception as error:
        conclude("failed", first_line(error) or type(error).__name__)
        raise
    if signal_number:
        name = signal.Signals(signal_number).name
        trainer.run.print("stop", f"saved after {name}; {_how_to_resume(plan)}")
        conclude("stopped", name)
        ranks.max(0)  # a launcher kills the other ranks once one has left
        raise exception_for(signal_number)
    print_end(trainer)
    conclude("finished", trainer.stop_reason if trainer.step < trainer.steps else None)
    return RunResult(plan.folder.path, trainer.step, trainer.metrics)


def _how_to_resume(plan: RunPlan) -> str:
    if plan.config.run.resume == "never":
        return (
            f"to resume, run: moe-train train {shlex.quote(str(plan.folder.path))} run.resume=auto"
        )
    return "the same command resumes"


def _leave_finished(plan: RunPlan, reason: str, ranks: Ranks, console: Console) -> RunResult:
    """Take no step, but make up for a conclusion or an upload to a tracker that was missed."""
    checkpoint = plan.continued_checkpoint
    assert checkpoint
    step = checkpoint.manifest.step
    console.line("done", f"nothing is left to train: {reason}")
    if plan.start.kind == "fork":
        ranks.on_first(partial(_write_start, plan, ranks))
    status = Status.of(plan.folder) if ranks.is_first else None
    if status and status.outcome != "finished":
        _conclude(plan, status, "finished", reason if step < plan.steps else None, console)
    with _tracking(plan, ranks, console):
        return RunResult(plan.folder.path, step, checkpoint.metrics())


def _conclude(
    plan: RunPlan, status: Status, outcome: Outcome, reason: str | None, console: Console
) -> None:
    """Write the status and the report. What goes wrong here must not hide how the run ended."""
    status.outcome = outcome
    status.reason = reason
    try:
        status.save(plan.folder)
        if plan.config.log.report:
            from moe_train.analysis.report.writer import report

            console.text("Report", f"  {report(plan.folder.path)}")
    except Exception as error:  # noqa: BLE001
        logger.warning(
            "cannot write the run's report, which `moe-train report` tries again: %r", error
        )
