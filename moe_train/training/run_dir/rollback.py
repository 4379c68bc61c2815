"""Chooses the checkpoint that a run goes back to after a fault, and takes its folder there."""

from moe_train.checkpoint.catalog import prune, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.tracking.status import Rollback, Status
from moe_train.training.batch_source import BatchSource
from moe_train.training.callbacks.alarms import Fault
from moe_train.training.callbacks.callback import Run
from moe_train.training.run_dir.record import forget_after, keep_abandoned


def plan_rollback(
    run: Run, fault: Fault, status: Status, batches: BatchSource, ranks: Ranks, first_in_stage: int
) -> Rollback | None:
    """Return the rollback for a fault, or None if the config or the checkpoints allow none.

    Only sequences of the current stage are skipped, which began with the step `first_in_stage`.
    """
    settings = run.config.recovery
    if not settings.max_rollbacks:
        return None
    saved = ranks.on_first(lambda: saved_steps(RunFolder(run.dir)))
    candidates = [step for step in saved if step < fault.first_step]
    refusal = f"WARNING: no rollback after {fault.cause}"
    if not candidates:
        run.print("recovery", f"{refusal}; no checkpoint is from before it")
        return None
    if len(status.rollbacks) >= settings.max_rollbacks:
        run.print("recovery", f"{refusal}; recovery.max_rollbacks is used up")
        return None

    first_suspect = fault.first_step - settings.lookback
    to_step = max((step for step in candidates if step < first_suspect), default=candidates[0])
    first_skipped = max(first_suspect, to_step + 1, first_in_stage)
    return Rollback(
        at_step=run.step,
        to_step=to_step,
        cause=fault.cause,
        skipped_steps=(first_skipped, run.step),
        rows=batches.places(first_skipped, run.step),
    )


def announce_rollback(run: Run, rollback: Rollback) -> None:
    first, last = rollback.skipped_steps
    run.print(
        "recovery",
        f"WARNING: back to step {rollback.to_step} after {rollback.cause}. "
        f"The {len(rollback.rows)} sequences of steps {first} to {last} are skipped from now on",
    )


def rewind_folder(folder: RunFolder, step: int) -> None:
    """Drop the checkpoints and the records of later steps, and keep a copy of those records."""
    # In this order, a kill at any point leaves a run that resumes to the same history.
    keep_abandoned(folder)
    prune(folder, range(step + 1))
    forget_after(folder, step)
