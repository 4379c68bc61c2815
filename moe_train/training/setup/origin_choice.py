"""Chooses a job's origin, and lets that settle the job."""

from collections.abc import Callable

from moe_train.checkpoint.catalog import open_trained, saved_steps
from moe_train.config.job import Inherited, Job
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.files import user_path
from moe_train.training.setup.origin import FromCheckpoint, Origin
from moe_train.training.setup.pretrained_origin import open_pretrained


def with_origin(plan: Callable[[Inherited], Job]) -> tuple[Job, Origin]:
    """Plan a job, and plan it again with what its origin decides."""
    job = plan({})
    origin = _open_origin(job.config)
    settings = origin.settings(job.config)
    return plan(settings) if settings else job, origin


def _open_origin(config: Config) -> Origin:
    """Once the run has a checkpoint, that stands in for what it started from, which may be gone."""
    run = config.run
    if not (run.init_from or config.model.pretrained):
        return Origin()
    if run.dir and saved_steps(RunFolder(user_path(run.dir))):
        return FromCheckpoint(open_trained(run.dir))
    if run.init_from:
        return FromCheckpoint(open_trained(run.init_from))
    return open_pretrained(config.model)
