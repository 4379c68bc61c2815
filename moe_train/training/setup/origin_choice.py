"""Chooses a job's origin, and lets that settle the job."""

from collections.abc import Callable

from moe_train.checkpoint.catalog import open_newest, open_trained, saved_steps
from moe_train.config.model import ModelConfig
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.workload import Inherited, Workload
from moe_train.errors import UserError
from moe_train.files import anchored, user_path
from moe_train.loading.files.model_files import ModelFiles
from moe_train.training.setup.origin import ForkFrom, FromCheckpoint, InitFrom, Origin
from moe_train.training.setup.pretrained_origin import open_pretrained


def with_origin(plan: Callable[[Inherited], Workload]) -> tuple[Workload, Origin]:
    """Plan a job, and plan it again with what its origin decides."""
    workload = plan({})
    origin, pinned = _open_origin(workload.config)
    settings = {**origin.settings(workload.config), **pinned}
    settled = plan(settings) if settings else workload
    if not workload.config.train.is_given(
        "unfreeze"
    ):  # a default, which an earlier run may overrule
        settled.config.train.model_fields_set.discard("unfreeze")
    return settled, origin


def _open_origin(config: Config) -> tuple[Origin, Inherited]:
    """And a hub model's commit.

    Once the run has a checkpoint, that stands in for what it started from, which may be gone.
    """
    run = config.run
    if not (run.init_from or run.fork_from or config.model.pretrained):
        return Origin(), {}
    if run.dir and saved_steps(RunFolder(user_path(run.dir))):
        return FromCheckpoint(open_trained(run.dir)), {}
    if run.fork_from:
        return ForkFrom(open_trained(run.fork_from)), {}
    if run.init_from:
        return InitFrom(open_newest(run.init_from)), {}
    model, commit = config.model, _commit(config.model)
    origin = open_pretrained(model.model_copy(update={"revision": commit or model.revision}))
    return origin, {"model.commit": (commit, str(model.pretrained))}


def _commit(model: ModelConfig) -> str | None:
    commit = ModelFiles(anchored(str(model.pretrained)), model.revision or model.commit).commit()
    if model.commit not in (None, commit):
        now = f"{model.revision or model.commit} is now {commit}" if commit else "is a folder"
        raise UserError(
            f"model.commit is {model.commit}, but {model.pretrained} {now}; set model.commit=null "
            "to take that, or model.revision=null to load that commit from the hub"
        )
    return commit
