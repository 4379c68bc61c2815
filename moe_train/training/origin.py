"""The model and tokenizer of a run that starts from another run's checkpoint."""

from collections.abc import Callable

from moe_train.checkpoint.catalog import open_trained, saved_steps
from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.job import Inherited, Job
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import RunConfig
from moe_train.config.tree import flatten
from moe_train.files import user_path

_INHERITED = ("model.", "data.tokenizer", "data.vocab_size")
_OWN = ("model.attention", "model.dropout")


def _open_origin(run: RunConfig) -> Checkpoint:
    """Once the run has a checkpoint, that stands in for `run.init_from`, which may be gone."""
    assert run.init_from is not None
    started = run.dir and saved_steps(RunFolder(user_path(run.dir)))
    return open_trained(run.dir if run.dir and started else run.init_from)


def with_origin(plan: Callable[[Inherited], Job]) -> tuple[Job, Checkpoint | None]:
    """Plan a job, and plan it again with what it inherits if it has a `run.init_from`."""
    job = plan({})
    if job.config.run.init_from is None:
        return job, None
    origin = _open_origin(job.config.run)
    return plan(inherited_settings(origin)), origin


def inherited_settings(origin: Checkpoint) -> Inherited:
    settings = flatten(origin.config().model_dump(mode="json"))
    return {
        key: (value, f"the checkpoint {origin.folder}")
        for key, value in settings.items()
        if key.startswith(_INHERITED) and key not in _OWN
    }
