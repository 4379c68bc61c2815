"""Logs an exported model to its run in MLflow."""

import sys
from importlib.metadata import version
from pathlib import Path

import mlflow

from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError, first_line
from moe_train.tracking.mlflow_destination import tracking_uri
from moe_train.tracking.mlflow_mirror import MlflowMirror
from moe_train.tracking.passwords import printing_no_password, without_password


def log_model(folder: RunFolder, exported: Path, ours: bool) -> str:
    """Log the model and return its URI. `ours` says that loading it needs moe-train."""
    packages = ["torch", "transformers", "moe-train"] if ours else ["torch", "transformers"]
    needs = [f"{name}=={version(name).partition('+')[0]}" for name in packages]
    callers_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    try:
        with printing_no_password(sys.stderr):
            mirror = MlflowMirror(folder)  # makes the run, if training did not
            mirror.send()
            mirror.send_config()
            mlflow.set_tracking_uri(tracking_uri(folder))
            # Nested, or a run that the caller has active would be in the way.
            with mlflow.start_run(mirror.run_id, nested=True):
                logged = mlflow.transformers.log_model(
                    str(exported), name="model", task="text-generation", pip_requirements=needs
                )
    except Exception as error:  # noqa: BLE001  (each store and driver raises its own kinds)
        reason = without_password(first_line(error))
        # Without its cause, whose message may have the password.
        raise TrainingError(
            f"{exported} is written, but MLflow did not take it: {reason}"
        ) from None
    finally:
        mlflow.set_tracking_uri(callers_uri)
    return str(logged.model_uri)
