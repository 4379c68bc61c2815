"""Makes one MLflow run match a run folder. Doing it again sends nothing twice."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Metric, Param, RunTag

from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import flatten
from moe_train.tracking.metrics_log import read_metrics
from moe_train.tracking.mirror import Ending, Mirror
from moe_train.tracking.mlflow_destination import Destination, tracking_uri
from moe_train.tracking.mlflow_lookup import find_run
from moe_train.tracking.passwords import without_login
from moe_train.tracking.status import Status

# MLflow's limits.
_METRICS_PER_BATCH = 1000
_PARAMS_PER_BATCH = 100
_VALUE_CHARACTERS = 6000
_NAME_CHARACTERS = 240


class Names:
    """Gives each key a name that MLflow accepts, and that no other key has."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def __call__(self, key: str) -> str:
        if key not in self._names:
            name = re.sub(r"[^\w./ -]|(?<=/)[./]|/$", "_", key[:_NAME_CHARACTERS])
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        return self._names[key]


class MlflowMirror(Mirror):
    def __init__(self, folder: RunFolder) -> None:
        """Find or create the folder's run, send its settings, and ask what else it has already."""
        super().__init__(folder)
        config = yaml.safe_load(folder.config.read_bytes())
        record = json.loads(folder.record.read_bytes())
        destination = Destination.of(folder) or Destination(experiment=config["log"]["experiment"])
        run_name = config["run"]["name"] or folder.path.absolute().name
        self._client, run, self._sweep_id = find_run(folder, destination, record["id"], run_name)
        self.run_id = run.info.run_id
        self._experiment_id = run.info.experiment_id
        self._shares_text = config["log"].get("share_text", False)
        self._name = Names()
        self._is_running = False
        self._offset = 0  # in metrics.jsonl
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._status: Status | None = None
        self._alarm_count = sum(key.startswith("alarm.") for key in run.data.tags)
        self._rollback_count = sum(key.startswith("rollback.") for key in run.data.tags)
        self._send_settings(flatten(config), record["facts"], run.data.params)

    def send(self) -> None:
        """Send the metrics, alarms and rollbacks that MLflow does not have yet."""
        if not self._is_running:
            self._client.update_run(self.run_id, status="RUNNING")
            self._is_running = True
        status = Status.of(self._folder)
        if status and status != self._status:
            self._send_alarms(status)
            self._send_rollbacks(status)
            self._status = status
        metrics = self._unsent_metrics()
        while batch := list(islice(metrics, _METRICS_PER_BATCH)):
            self._client.log_batch(self.run_id, metrics=batch)

    def link(self) -> str | None:
        uri = tracking_uri(self._folder)
        if not uri.startswith(("http://", "https://")):
            return None
        return f"{without_login(uri)}/#/experiments/{self._experiment_id}/runs/{self.run_id}"

    def finish(self, ending: Ending) -> None:
        self._client.set_terminated(self.run_id, ending)

    def send_config(self) -> None:
        self._upload(self.run_id, self._folder.config, self._folder.record)

    def send_files(self) -> None:
        self.send_config()
        self._upload_report(self.run_id, self._folder)
        self._upload(self.run_id, self._folder.heat_map)

    def finish_sweep(self) -> None:
        """End the sweep of which this run is a trial, and send its report."""
        sweep_file = self._folder.sweep
        assert self._sweep_id
        self._client.set_terminated(self._sweep_id, "FINISHED")
        self._upload_report(self._sweep_id, RunFolder(sweep_file.parent))
        self._upload(self._sweep_id, sweep_file)

    def _send_alarms(self, status: Status) -> None:
        for number in range(len(status.alarms) + 1, self._alarm_count + 1):  # rolled back
            self._client.delete_tag(self.run_id, f"alarm.{number}")
        for number, alarm in enumerate(status.alarms, 1):
            self._client.set_tag(self.run_id, f"alarm.{number}", str(alarm))
        self._alarm_count = len(status.alarms)

    def _send_rollbacks(self, status: Status) -> None:
        """Tag each new rollback, and go back with it. MLflow then shows both attempts."""
        for rollback in status.rollbacks[self._rollback_count :]:
            self._rollback_count += 1
            text = f"to step {rollback.to_step}, after {rollback.cause}"
            self._client.set_tag(self.run_id, f"rollback.{self._rollback_count}", text)
            self._offset = 0
            for name, step in self._last_steps.items():
                self._last_steps[name] = min(step, rollback.to_step)

    def _unsent_metrics(self) -> Iterator[Metric]:
        milliseconds = int(time.time() * 1000)
        for line, offset in read_metrics(self._folder.metrics, self._offset):
            step = line.pop("step")
            for key, value in line.items():
                name = self._name(key)
                if step > self._last_steps.get(name, -1):
                    self._last_steps[name] = step
                    yield Metric(
                        name, math.nan if value is None else float(value), milliseconds, step
                    )
            self._offset = offset

    def _send_settings(
        self, settings: Mapping[str, Any], facts: Mapping[str, str], sent: Mapping[str, str]
    ) -> None:
        params = []
        tags = [RunTag(key, value) for key, value in facts.items()]
        if commit := facts.get("git.commit"):
            tags.append(RunTag("mlflow.source.git.commit", commit.removesuffix("-dirty")))
        for name, text in self._as_parameters(settings):
            if name not in sent:
                params.append(Param(name, text))
            elif sent[name] != text:  # a parameter cannot change
                tags.append(RunTag(f"resumed.{name}", text))
        for start in range(0, max(len(params), len(tags)), _PARAMS_PER_BATCH):
            batch = slice(start, start + _PARAMS_PER_BATCH)
            self._client.log_batch(self.run_id, params=params[batch], tags=tags[batch])

    def _as_parameters(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """Yield each setting's name and text. A long one goes on in `KEY.part2` and so on."""
        for key, value in settings.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for number, start in enumerate(range(0, len(text), _VALUE_CHARACTERS), 1):
                name = self._name(key if number == 1 else f"{key}.part{number}")
                yield name, text[start : start + _VALUE_CHARACTERS]

    def _upload_report(self, run_id: str, folder: RunFolder) -> None:
        """Upload the report without the user's text, unless `log.share_text` lets that go."""
        path = folder.report if self._shares_text else folder.report_without_text
        if path.exists():
            self._client.log_text(run_id, path.read_text(encoding="utf-8"), folder.report.name)

    def _upload(self, run_id: str, *artifacts: Path) -> None:
        for path in artifacts:
            if path.exists():
                self._client.log_artifact(run_id, str(path))
