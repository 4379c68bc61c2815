"""Finds the MLflow run of a run folder, or makes it, with its experiment and its database."""

import json
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Run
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

_ID_TAG, _PARENT_TAG = "moe_train.run_id", "mlflow.parentRunId"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for traces


class Found(NamedTuple):
    client: MlflowClient
    run: Run
    sweep_id: str | None  # of the run under which a sweep's trials nest


def find_run(folder: RunFolder, destination: Destination, own_id: str, name: str) -> Found:
    if (database := local_database(folder)) is None:
        return _find(folder, destination, own_id, name, None)
    with FileLock(database.with_name(".mlflow.db.lock")):  # other runs create the same things
        if not database.exists():
            _create_database(database)
        artifacts = database.with_name("mlartifacts").as_uri()
        return _find(folder, destination, own_id, name, artifacts)


def _create_database(path: Path) -> None:
    """One that a kill or a full disk had left half made would never open again."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mlflow-") as scratch:
        (draft := Path(scratch, path.name)).touch()  # sqlite's own mode lets no group write
        MlflowClient(sqlite_uri(draft))
        draft.rename(path)


def _find(
    folder: RunFolder, destination: Destination, own_id: str, name: str, artifacts: str | None
) -> Found:
    client, request = MlflowClient(tracking_uri(folder)), destination.request
    outer = None
    if outer_id := request.run_id or request.parent_id:
        outer = _existing(client.get_run, "run", outer_id)
        if outer.info.lifecycle_stage == LifecycleStage.DELETED:
            raise UserError(
                f"the run {outer_id} is deleted; restore it with `mlflow runs restore --run-id "
                f"{outer_id}`, or name another in MLFLOW_RUN_ID"
            )
        if request.run_id and not folder.sweep.exists() and _is_free_for(outer, own_id):
            client.set_tag(outer_id, _ID_TAG, own_id)
            return Found(client, outer, None)
    experiment, sweep_id = _experiment(client, destination, outer, artifacts), None
    if folder.sweep.exists():
        sweep = json.loads(folder.sweep.read_bytes())["id"]
        parent = _find_or_create(client, experiment, sweep, folder.sweep.parent.name, outer_id)
        outer_id = sweep_id = parent.info.run_id
    run = _find_or_create(client, experiment, own_id, name, outer_id)
    if folder.parent.exists():
        _link_fork(client, run, json.loads(folder.parent.read_bytes()))
    return Found(client, run, sweep_id)


def _link_fork(client: MlflowClient, run: Run, origin: dict[str, Any]) -> None:
    """It nests under its parent's run, if that is in its experiment and it has no other."""
    tags = {"fork.checkpoint": origin["checkpoint"], "fork.step": origin["step"]}
    if "id" in origin and (parent := _with_id(client, run.info.experiment_id, origin["id"])):
        tags["fork.run_id"] = parent.info.run_id
        tags[_PARENT_TAG] = run.data.tags.get(_PARENT_TAG, parent.info.run_id)
    for key, value in tags.items():
        client.set_tag(run.info.run_id, key, value)


def _is_free_for(run: Run, own_id: str) -> bool:
    """The curves of two trainings must not mix."""
    if _ID_TAG in run.data.tags:
        return bool(run.data.tags[_ID_TAG] == own_id)
    return not any(key.startswith(("train/", "val/")) for key in run.data.metrics)


def _experiment(
    client: MlflowClient, destination: Destination, outer: Run | None, artifacts: str | None
) -> str:
    name, request, number = destination.experiment, destination.request, None
    if name == DEFAULT_EXPERIMENT:  # then in MLflow's own order
        if outer:
            number = outer.info.experiment_id
        elif request.experiment_id:  # also what `mlflow.set_experiment` leaves
            number = request.experiment_id
        else:
            name = request.experiment_name or name
    if number:
        experiment = _existing(client.get_experiment, "experiment", number)
    elif (experiment := client.get_experiment_by_name(name)) is None:
        return str(client.create_experiment(name, artifacts, _TRAINING_VIEW))
    if experiment.lifecycle_stage == LifecycleStage.DELETED:
        raise UserError(
            f"the experiment {experiment.name} is deleted; restore it with `mlflow experiments "
            f"restore --experiment-id {experiment.experiment_id}`, or set log.experiment to another"
        )
    return str(experiment.experiment_id)


def _existing(get: Callable[[str], Any], kind: str, number: str) -> Any:
    try:
        return get(number)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        raise UserError(
            f"there is no {kind} with the id {number}; correct MLFLOW_{kind.upper()}_ID, or unset "
            "it and delete the run's mlflow.json"
        ) from error


def _find_or_create(
    client: MlflowClient, experiment: str, own_id: str, name: str, parent_id: str | None
) -> Run:
    if found := _with_id(client, experiment, own_id):
        return found
    tags = {_ID_TAG: own_id} | ({_PARENT_TAG: parent_id} if parent_id else {})
    return client.create_run(experiment, tags=tags, run_name=name)


def _with_id(client: MlflowClient, experiment: str, own_id: str) -> Run | None:
    query = f"tags.`{_ID_TAG}` = '{uuid.UUID(own_id).hex}'"
    return next(iter(client.search_runs([experiment], query)), None)
