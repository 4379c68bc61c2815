"""Finds the MLflow run of a run folder, or makes it, with its experiment and its database."""

import json
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mlflow.store.tracking.sqlalchemy_store  # noqa: F401  (slow, so a feeder does it as it waits)
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException

from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.tracking.mlflow_destination import (
    DEFAULT_EXPERIMENT,
    Destination,
    local_database,
    sqlite_uri,
    tracking_uri,
)

_ID_TAG = "moe_train.run_id"  # it holds the id in the folder's run.json or sweep.json
_PARENT_TAG = "mlflow.parentRunId"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for traces


class FoundRun(NamedTuple):
    client: MlflowClient
    run: MlflowRun
    sweep_id: str | None  # of the run under which a sweep's trials nest


def find_run(folder: RunFolder, destination: Destination, folder_id: str, name: str) -> FoundRun:
    """Return the run that is tagged with the folder's id. A new one gets that name."""
    database = local_database(folder)
    if database is None:
        return _find_in_store(folder, destination, folder_id, name, artifacts=None)
    with FileLock(database.with_name(".mlflow.db.lock")):  # other runs create the same things
        if not database.exists():
            _create_database(database)
        artifacts = database.with_name("mlartifacts").as_uri()
        return _find_in_store(folder, destination, folder_id, name, artifacts)


def _create_database(path: Path) -> None:
    """Create it under another name, since one that a kill left half made would never open."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as scratch:
        draft = Path(scratch, path.name)
        draft.touch()  # sqlite's own mode lets no group write
        MlflowClient(sqlite_uri(draft))
        draft.rename(path)


def _find_in_store(
    folder: RunFolder, destination: Destination, folder_id: str, name: str, artifacts: str | None
) -> FoundRun:
    client = MlflowClient(tracking_uri(folder))
    request = destination.request
    is_trial = folder.sweep.exists()
    parent_id = request.run_id or request.parent_id
    named_run = _live_run(client, parent_id) if parent_id else None
    if named_run and request.run_id and not is_trial and _is_free_for(named_run, folder_id):
        client.set_tag(request.run_id, _ID_TAG, folder_id)
        return FoundRun(client, named_run, None)

    experiment_id = _find_experiment(client, destination, named_run, artifacts)
    sweep_id = None
    if is_trial:
        sweep_folder_id = json.loads(folder.sweep.read_bytes())["id"]
        sweep_name = folder.sweep.parent.name
        sweep = _find_or_create(client, experiment_id, sweep_folder_id, sweep_name, parent_id)
        sweep_id = sweep.info.run_id
    run = _find_or_create(client, experiment_id, folder_id, name, sweep_id or parent_id)
    if folder.parent.exists():
        _link_fork(client, run, json.loads(folder.parent.read_bytes()))
    return FoundRun(client, run, sweep_id)


def _live_run(client: MlflowClient, run_id: str) -> MlflowRun:
    run = _get_by_id(client.get_run, "run", run_id)
    if run.info.lifecycle_stage == LifecycleStage.DELETED:
        raise UserError(
            f"the run {run_id} is deleted; restore it with `mlflow runs restore --run-id "
            f"{run_id}`, or name another in MLFLOW_RUN_ID"
        )
    return run


def _is_free_for(run: MlflowRun, folder_id: str) -> bool:
    """Return whether a run holds no other training, whose curves would mix with the folder's."""
    if _ID_TAG in run.data.tags:
        return bool(run.data.tags[_ID_TAG] == folder_id)
    return not any(key.startswith(("train/", "val/")) for key in run.data.metrics)


def _link_fork(client: MlflowClient, run: MlflowRun, fork: Mapping[str, Any]) -> None:
    """Tag a fork with its start, and nest it under its parent unless it nests elsewhere."""
    tags = {"fork.checkpoint": fork["checkpoint"], "fork.step": fork["step"]}
    parent = _tagged_with(client, run.info.experiment_id, fork["id"]) if "id" in fork else None
    if parent:
        tags["fork.run_id"] = parent.info.run_id
        tags[_PARENT_TAG] = run.data.tags.get(_PARENT_TAG, parent.info.run_id)
    for key, value in tags.items():
        client.set_tag(run.info.run_id, key, value)


def _find_experiment(
    client: MlflowClient, destination: Destination, parent: MlflowRun | None, artifacts: str | None
) -> str:
    """Return the id of `log.experiment` if that is set, or else follow MLflow's own order."""
    name = destination.experiment
    experiment_id = None
    if name == DEFAULT_EXPERIMENT:
        request = destination.request
        experiment_id = parent.info.experiment_id if parent else request.experiment_id
        name = request.experiment_name or name
    if experiment_id:
        experiment = _get_by_id(client.get_experiment, "experiment", experiment_id)
    else:
        experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return str(client.create_experiment(name, artifacts, _TRAINING_VIEW))
    if experiment.lifecycle_stage == LifecycleStage.DELETED:
        raise UserError(
            f"the experiment {experiment.name} is deleted; restore it with `mlflow experiments "
            f"restore --experiment-id {experiment.experiment_id}`, or set log.experiment to another"
        )
    return str(experiment.experiment_id)


def _get_by_id(get: Callable[[str], Any], kind: str, id_: str) -> Any:
    try:
        return get(id_)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        raise UserError(
            f"there is no {kind} with the id {id_}; correct MLFLOW_{kind.upper()}_ID, or unset "
            "it and delete the run's mlflow.json"
        ) from error


def _find_or_create(
    client: MlflowClient, experiment_id: str, folder_id: str, name: str, parent_id: str | None
) -> MlflowRun:
    if run := _tagged_with(client, experiment_id, folder_id):
        return run
    tags = {_ID_TAG: folder_id}
    if parent_id:
        tags[_PARENT_TAG] = parent_id
    return client.create_run(experiment_id, tags=tags, run_name=name)


def _tagged_with(client: MlflowClient, experiment_id: str, folder_id: str) -> MlflowRun | None:
    query = f"tags.`{_ID_TAG}` = '{uuid.UUID(folder_id).hex}'"
    return next(iter(client.search_runs([experiment_id], query)), None)
