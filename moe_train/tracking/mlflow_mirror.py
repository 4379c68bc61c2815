"""Makes one MLflow run match a run folder. Doing it again sends nothing twice."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import yaml
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import flatten
from moe_train.tracking.metrics_log import read_metrics
from moe_train.tracking.mlflow_link import local_database, tracking_uri

_ID_TAG = "moe_train.run_id"
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the one for traces
# MLflow's limits.
_METRICS_PER_BATCH, _PARAMS_PER_BATCH, _VALUE_CHARS, _NAME_CHARS = 1000, 100, 6000, 240


class MlflowMirror:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._offset = folder, 0
        self._names: dict[str, str] = {}
        config = yaml.safe_load(folder.config.read_bytes())
        record = json.loads(folder.record.read_bytes())
        database = local_database(folder)
        # Two runs that create one database at the same time would break it.
        with FileLock(database.with_name(".mlflow.db.lock")) if database else nullcontext():
            self._client = MlflowClient(tracking_uri(folder))
            run = self._find_or_create(config, record["id"])
        self.run_id = run.info.run_id
        self._sent = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._client.update_run(self.run_id, status="RUNNING")
        self._send_settings(flatten(config), record["facts"], run.data.params)

    def send_metrics(self) -> None:
        metrics = self._unsent()
        while batch := list(islice(metrics, _METRICS_PER_BATCH)):
            self._client.log_batch(self.run_id, metrics=batch)

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)

    def _find_or_create(self, config: dict[str, Any], run_id: str) -> Run:
        name = config["log"]["experiment"]
        if experiment := self._client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            database = local_database(self._folder)
            artifacts = database and database.with_name("mlartifacts").as_uri()
            experiment_id = self._client.create_experiment(name, artifacts, _TRAINING_VIEW)
        found = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{run_id}'")
        if found:
            return found[0]
        run_name = config["run"]["name"] or self._folder.path.absolute().name
        return self._client.create_run(experiment_id, tags={_ID_TAG: run_id}, run_name=run_name)

    def _send_settings(
        self, settings: dict[str, Any], facts: dict[str, str], sent: dict[str, str]
    ) -> None:
        values = dict(part for item in settings.items() for part in self._parts(*item))
        params = [Param(key, value) for key, value in values.items() if key not in sent]
        # A parameter cannot change, so one that a resume has changed becomes a tag.
        tags = [RunTag(f"resumed.{k}", v) for k, v in values.items() if sent.get(k, v) != v]
        tags += [RunTag(key, value) for key, value in facts.items()]
        if commit := facts.get("git.commit"):
            tags.append(RunTag("mlflow.source.git.commit", commit.removesuffix("-dirty")))
        for start in range(0, max(len(params), len(tags)), _PARAMS_PER_BATCH):
            batch = slice(start, start + _PARAMS_PER_BATCH)
            self._client.log_batch(self.run_id, params=params[batch], tags=tags[batch])
        for path in (self._folder.config, self._folder.record):
            self._client.log_artifact(self.run_id, str(path))

    def _parts(self, key: str, value: object) -> Iterator[tuple[str, str]]:
        """A long value goes on in `key.part2`, `key.part3` and so on."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for number, start in enumerate(range(0, len(text), _VALUE_CHARS), 1):
            name = self._name(key if number == 1 else f"{key}.part{number}")
            yield name, text[start : start + _VALUE_CHARS]

    def _unsent(self) -> Iterator[Metric]:
        now = int(time.time() * 1000)
        for line, offset in read_metrics(self._folder.metrics, self._offset):
            step = line.pop("step")
            for key, value in line.items():
                if step > self._sent.get(name := self._name(key), -1):
                    yield Metric(name, float("nan" if value is None else value), now, step)
            self._offset = offset

    def _name(self, key: str) -> str:
        """A name that MLflow accepts, and that no other key has."""
        if key not in self._names:
            name = re.sub(r"[^\w./ -]|(?<=/)[./]", "_", key)[:_NAME_CHARS]
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        return self._names[key]
