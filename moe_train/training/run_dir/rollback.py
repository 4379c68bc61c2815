"""Takes a run folder back to a checkpoint, and keeps the offending rows out from there on."""

from moe_train.checkpoint.catalog import checkpoint_path, prune, saved_steps
from moe_train.checkpoint.reader import Checkpoint
from moe_train.tracking.status import Rollback
from moe_train.training.run_dir.record import forget_after, keep_abandoned
from moe_train.training.run_dir.resume import open_checked
from moe_train.training.session import Session


def plan_rollback(session: Session, first_bad: int, cause: str) -> None:
    """Set `session.rollback`, where the config asks for that and a checkpoint allows it."""
    settings, step = session.config.recovery, session.step
    if not settings.max_rollbacks:
        return
    saved = session.engine.ranks.on_first(lambda: saved_steps(session.folder))
    earlier = [number for number in saved if number < first_bad]
    if not earlier or len(session.status.rollbacks) >= settings.max_rollbacks:
        why = "recovery.max_rollbacks is used up" if earlier else "no checkpoint is from before it"
        session.console.line("recovery", f"{step}  WARNING: no rollback after {cause}; {why}")
        return
    suspect = first_bad - settings.lookback
    to_step = max((number for number in earlier if number < suspect), default=earlier[0])
    first = max(suspect, to_step + 1, session.course.at(step).first_step)
    rows = session.sampler.places(first, step)
    session.rollback = Rollback(
        at_step=step, to_step=to_step, cause=cause, skipped_steps=(first, step), rows=rows
    )


def roll_back(session: Session) -> Checkpoint:
    """Carry out `session.rollback`, and return the checkpoint to restore."""
    rollback, folder, ranks = session.rollback, session.folder, session.engine.ranks
    assert rollback is not None
    checkpoint = open_checked(ranks, checkpoint_path(folder, rollback.to_step))
    first, last = rollback.skipped_steps
    session.console.line(
        "recovery",
        f"{rollback.at_step}  WARNING: back to step {rollback.to_step} after {rollback.cause}. "
        f"The {len(rollback.rows)} sequences of steps {first} to {last} are skipped from now on",
    )

    def forget() -> None:
        """In this order, a kill at any point leaves a run that resumes to the same history."""
        keep_abandoned(folder)
        prune(folder, range(rollback.to_step + 1))
        forget_after(folder, rollback.to_step)

    ranks.on_first(forget)
    session.status.rollbacks.append(rollback)
    session.save_status()
    session.course.skip(rollback.rows, rollback.at_step, rollback.to_step)
    session.rollback = None
    return checkpoint
