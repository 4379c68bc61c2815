"""Logs an exported model to its run in MLflow."""

from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException

from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError, first_line
from moe_train.tracking.mlflow_link import tracking_uri, without_password
from moe_train.tracking.mlflow_mirror import MlflowMirror


def log_model(folder: RunFolder, exported: Path, ours: bool) -> str:
    """Returns its URI. `ours` says that loading it needs moe-train."""
    packages = ["torch", "transformers", *["moe-train"] * ours]
    needs = [f"{name}=={version(name).partition('+')[0]}" for name in packages]
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    try:
        mirror = MlflowMirror(folder)  # makes the run, if training did not
        mirror.send()
        mlflow.set_tracking_uri(tracking_uri(folder))
        with mlflow.start_run(mirror.run_id):
            logged = mlflow.transformers.log_model(
                str(exported), name="model", task="text-generation", pip_requirements=needs
            )
    except (MlflowException, OSError) as error:
        reason = without_password(first_line(error))
        raise TrainingError(
            f"{exported} is written, but MLflow did not take it: {reason}"
        ) from error
    finally:
        mlflow.set_tracking_uri(before)
    return str(logged.model_uri)
