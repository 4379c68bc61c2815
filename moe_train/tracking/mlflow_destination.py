"""Where in MLflow a run goes, by its config, MLflow's variables and the program that called."""

import logging
import os
import sys
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import LogConfig
from moe_train.errors import UserError
from moe_train.files import write_atomically
from moe_train.tracking.passwords import masked_uri

logger = logging.getLogger(__name__)

DEFAULT_EXPERIMENT = LogConfig().experiment
CLIENT_SETTINGS = {  # for our own processes, unless the user has set them
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # We retry for as long as the run lasts, so one attempt should fail quickly.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}
_URI = "MLFLOW_TRACKING_URI"
_RUN_ID = "MLFLOW_RUN_ID"
_EXPERIMENT_ID = "MLFLOW_EXPERIMENT_ID"


class MlflowRequest(BaseModel):
    """The experiment or run that the user has named in one of MLflow's own ways."""

    experiment_name: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None  # to log to
    parent_id: str | None = None  # to nest under


class Destination(BaseModel):
    """The content of mlflow.json, by which a resume finds its run without the variables."""

    experiment: str  # `log.experiment`
    store: str | None = None  # the user's, masked. Ids mean nothing in another
    request: MlflowRequest = MlflowRequest()

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        try:
            stored = cls.model_validate_json(folder.destination.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise UserError(f"{folder.destination} is damaged; delete it") from error
        if stored.store != _masked_store():
            stored.request = MlflowRequest(experiment_name=stored.request.experiment_name)
        return stored


def settle_destination(folder: RunFolder, experiment: str) -> None:
    """Write mlflow.json. If the user names no place now, the run goes where it went before."""
    request = _request()
    if request == MlflowRequest() and (earlier := Destination.of(folder)):
        request = earlier.request
    destination = Destination(experiment=experiment, store=_masked_store(), request=request)
    write_atomically(folder.destination, destination.model_dump_json(indent=1) + "\n")


def users_store() -> str | None:
    """Return the URI of the user's store: the named one, or the one that the caller is using."""
    if uri := os.environ.get(_URI):
        return uri
    in_use = _active_run() or os.environ.get(_RUN_ID) or os.environ.get(_EXPERIMENT_ID)
    mlflow = sys.modules.get("mlflow")
    return str(mlflow.get_tracking_uri()) if mlflow and in_use else None


def local_database(folder: RunFolder) -> Path | None:
    """Return the sqlite file beside the run folder, or None if the user has a store."""
    return None if users_store() else folder.path.absolute().parent / "mlflow.db"


def sqlite_uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def tracking_uri(folder: RunFolder) -> str:
    database = local_database(folder)
    return sqlite_uri(database) if database else str(users_store())


def child_environment() -> dict[str, str]:
    """Return variables that tell a child process of the caller's store and active run."""
    run = _active_run()
    variables = {_URI: users_store(), _RUN_ID: run and run.info.run_id}
    return {name: value for name, value in variables.items() if value}


def _request() -> MlflowRequest:
    if run := _active_run():
        return MlflowRequest(parent_id=run.info.run_id)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
    ids = {key: value for key in (_EXPERIMENT_ID, _RUN_ID) if (value := os.environ.get(key))}
    if ids and not users_store():
        logger.warning("ignoring %s, since %s does not say where that is", min(ids), _URI)
        ids = {}
    return MlflowRequest(
        experiment_name=name, experiment_id=ids.get(_EXPERIMENT_ID), run_id=ids.get(_RUN_ID)
    )


def _active_run() -> Any:
    mlflow = sys.modules.get("mlflow")  # slow to import, and loaded if there is one
    return mlflow and mlflow.active_run()


def _masked_store() -> str | None:
    uri = users_store()
    return masked_uri(uri) if uri else None
