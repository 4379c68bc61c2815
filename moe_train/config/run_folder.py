"""Where a run keeps what."""

import re
from pathlib import Path
from typing import NamedTuple

SWEEP_FILE = "sweep.json"
SWEEP_FORMAT_VERSION = 2


class RunFolder(NamedTuple):
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        """The file with the run's id, and the versions and strategy that it last ran with."""
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def original(self) -> Path:
        """The folder with what the run keeps of its pretrained model's files."""
        return self.path / "original"

    @property
    def original_draft(self) -> Path:
        """That folder while it is being written."""
        return self.path / ".original.partial"

    @property
    def parent(self) -> Path:
        """The file that says what the run was forked from, if it is a fork."""
        return self.path / "fork.json"

    @property
    def changes(self) -> Path:
        return self.path / "config-history.jsonl"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def destination(self) -> Path:
        """The file that says where in MLflow the run goes."""
        return self.path / "mlflow.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def loads(self) -> Path:
        return self.path / "loads.bin"

    @property
    def dynamics(self) -> Path:
        return self.path / "dynamics"

    @property
    def answers(self) -> Path:
        """The folder with the answers that `eval.reward` has scored."""
        return self.path / "answers"

    @property
    def samples(self) -> Path:
        """The folder with some of the completions that the run has learnt from."""
        return self.path / "samples"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def report_without_text(self) -> Path:
        """The copy that MLflow gets, which has none of the user's text."""
        return self.path / "report-without-text.html"

    @property
    def heat_map(self) -> Path:
        return self.path / "loads.png"

    @property
    def sweep(self) -> Path:
        """The record of the sweep around the run, if it is a trial of one."""
        return self.path.absolute().parent / SWEEP_FILE

    def checkpoint_folders(self) -> list[Path]:
        """Return the folders of its checkpoints, intact or not, the newest first."""
        return list(reversed(step_folders(self.checkpoints).values()))

    def answer_file(self, step: int) -> Path:
        return self.answers / f"step-{step:06d}.jsonl"

    def answer_files(self) -> dict[int, Path]:
        """Return the files of answers that it has, by step, the oldest first."""
        return _by_step(self.answers, ".jsonl")

    def sample_file(self, step: int) -> Path:
        return self.samples / f"step-{step:06d}.jsonl"

    def sample_files(self) -> dict[int, Path]:
        """Return the files of samples that it has, by step, the oldest first."""
        return _by_step(self.samples, ".jsonl")

    def has_answers_in(self, path: Path) -> bool:
        """Return whether that is one of the run's files of answers or of samples."""
        is_named_so = path.parent in (self.answers, self.samples) and path.match("step-*.jsonl")
        return is_named_so and self.is_run()

    def manifests(self) -> list[Path]:
        """Return its checkpoints' manifests, the newest first. A checkpoint gives its own."""
        return [folder / "manifest.json" for folder in self.checkpoint_folders() or [self.path]]

    def is_run(self) -> bool:
        return self.record.is_file()


def step_folders(parent: Path) -> dict[int, Path]:
    """Return the subfolders that are named for a step, by that step, the oldest first."""
    return _by_step(parent, "")


def _by_step(parent: Path, suffix: str) -> dict[int, Path]:
    pattern = rf"step-(\d+){re.escape(suffix)}"
    matches = (re.fullmatch(pattern, path.name) for path in parent.glob("step-*"))
    return dict(sorted((int(match[1]), parent / match[0]) for match in matches if match))
