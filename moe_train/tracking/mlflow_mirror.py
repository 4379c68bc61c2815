"""Makes one MLflow run match a run folder. Doing it again sends nothing twice."""

import json
import re
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Metric, Param, RunTag

from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import flatten
from moe_train.tracking.metrics_log import read_metrics
from moe_train.tracking.mlflow_destination import Destination
from moe_train.tracking.mlflow_lookup import find_run
from moe_train.tracking.status import Status

# MLflow's limits.
_METRICS_PER_BATCH, _PARAMS_PER_BATCH, _VALUE_CHARS, _NAME_CHARS = 1000, 100, 6000, 240


class Names:
    """Gives each key a name that MLflow accepts, and that no other key has."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __call__(self, key: str) -> str:
        if key not in self._given:
            name = re.sub(r"[^\w./ -]|(?<=/)[./]|/$", "_", key[:_NAME_CHARS])
            while name in self._given.values():
                name += "_"
            self._given[key] = name
        return self._given[key]


class MlflowMirror:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._offset = folder, 0
        self._name = Names()
        self._started = False
        config = yaml.safe_load(folder.config.read_bytes())
        self._shares_text = config["log"].get("share_text", False)  # older runs lack the key
        record = json.loads(folder.record.read_bytes())
        destination = Destination.of(folder) or Destination(experiment=config["log"]["experiment"])
        name = config["run"]["name"] or folder.path.absolute().name
        self._client, run, self._sweep_id = find_run(folder, destination, record["id"], name)
        self.run_id = run.info.run_id
        self._sent = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._status: Status | None = None
        self._alarms = sum(key.startswith("alarm.") for key in run.data.tags)
        self._rollbacks = sum(key.startswith("rollback.") for key in run.data.tags)
        self._send_settings(flatten(config), record["facts"], run.data.params)

    def send(self) -> None:
        """Whatever is new."""
        if not self._started:
            self._client.update_run(self.run_id, status="RUNNING")
            self._started = True
        status = Status.of(self._folder)
        if status and status != self._status:
            self._send_status(status)
        metrics = self._unsent()
        while batch := list(islice(metrics, _METRICS_PER_BATCH)):
            self._client.log_batch(self.run_id, metrics=batch)

    def _send_status(self, status: Status) -> None:
        """MLflow cannot take values back, so after a rollback it shows both attempts."""
        tags = {f"alarm.{number}": str(alarm) for number, alarm in enumerate(status.alarms, 1)}
        for stale in range(len(status.alarms) + 1, self._alarms + 1):
            self._client.delete_tag(self.run_id, f"alarm.{stale}")
        for number, rollback in enumerate(status.rollbacks, 1):
            tags[f"rollback.{number}"] = f"to step {rollback.to_step}, after {rollback.cause}"
            if number > self._rollbacks:
                self._offset = 0
                self._sent = {key: min(step, rollback.to_step) for key, step in self._sent.items()}
        for key, value in tags.items():
            self._client.set_tag(self.run_id, key, value)
        self._status = status
        self._alarms = len(status.alarms)
        self._rollbacks = len(status.rollbacks)

    def finish(self, status: str) -> None:
        self._client.set_terminated(self.run_id, status)

    def send_config(self) -> None:
        self._upload(self.run_id, self._folder.config, self._folder.record)

    def send_report(self) -> None:
        self._upload_report(self.run_id, self._folder)
        self._upload(self.run_id, self._folder.heat_map)

    def finish_sweep(self) -> None:
        """That of which this run is a trial."""
        sweep = self._folder.sweep
        assert self._sweep_id
        self._client.set_terminated(self._sweep_id, "FINISHED")
        self._upload_report(self._sweep_id, RunFolder(sweep.parent))
        self._upload(self._sweep_id, sweep)

    def _upload_report(self, run_id: str, folder: RunFolder) -> None:
        """The user's text stays in the folder, unless `log.share_text` lets it go."""
        path = folder.report if self._shares_text else folder.report_without_text
        if path.exists():
            self._client.log_text(run_id, path.read_text(encoding="utf-8"), folder.report.name)

    def _upload(self, run_id: str, *artifacts: Path) -> None:
        """They go to a store of their own, which may fail while the server works."""
        for path in filter(Path.exists, artifacts):
            self._client.log_artifact(run_id, str(path))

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
                    self._sent[name] = step
                    yield Metric(name, float("nan" if value is None else value), now, step)
            self._offset = offset
