"""Logs to the MLflow run of a user's own program, off the step's path."""

from collections.abc import Mapping

import mlflow

from moe_train.tracking.mlflow_mirror import Names
from moe_train.tracking.status import Alarm


class ActiveRun:
    def __init__(self) -> None:
        self._name = Names()
        self._alarms_sent = 0

    def log(self, step: int, metrics: Mapping[str, float], alarms: list[Alarm]) -> None:
        named = {self._name(key): value for key, value in metrics.items()}
        mlflow.log_metrics(named, step, synchronous=False)
        for alarm in alarms[self._alarms_sent :]:
            self._alarms_sent += 1
            mlflow.set_tag(f"alarm.{self._alarms_sent}", str(alarm), synchronous=False)

    def flush(self) -> None:
        mlflow.flush_async_logging()
