"""Does a long run grow in memory, or take longer to resume?

python benchmarks/long_run.py
"""

import contextlib
import io
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np

import moe_train
from moe_train.checkpoint.manifest import read_manifest
from moe_train.tracking.loads import append_loads
from moe_train.training import trainer

SMALL = (
    "model={hidden_size: 32, layers: 2}",
    "data={seq_len: 64, val_max_bytes: 10000}",
    "train.batch_size=4",
)


def train_watched(note: Callable[[], None], *arguments: object) -> Path:
    """`note` is called after each step."""
    run_step = trainer.run_step

    def watched(*given: object) -> object:
        result = run_step(*given)
        note()
        return result

    with patch.object(trainer, "run_step", watched), contextlib.redirect_stdout(io.StringIO()):
        return moe_train.train(*arguments).dir


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def age(run: Path, step: int) -> None:
    """Make a run of 10 steps look as if it had taken this many, and logged every tenth."""
    folder = (run / "checkpoints/step-000010").rename(run / f"checkpoints/step-{step:06d}")
    read_manifest(folder).model_copy(update={"step": step}).save(folder)
    line = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    with (run / "metrics.jsonl").open("a") as log:
        for logged in range(20, step + 1, 10):
            log.write(json.dumps(line | {"step": logged}) + "\n")
            append_loads(run / "loads.bin", logged, [0, 1], {}, np.ones((2, 16)))


def seconds_to_resume(run: Path, step: int) -> float:
    """Until the first step has been taken."""
    copy, times = shutil.copytree(run, run.with_name("copy")), []
    started = time.perf_counter()
    train_watched(
        lambda: times.append(time.perf_counter()), copy / "config.yaml", f"train.steps={step + 1}"
    )
    shutil.rmtree(copy)
    return times[0] - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        sizes: list[float] = []
        train_watched(lambda: sizes.append(resident_mib()), None, *SMALL, "train.steps=5000")
        print(
            "resident MiB:",
            ", ".join(f"{sizes[step - 1]:.1f} at step {step}" for step in (500, 1000, 2500, 5000)),
        )
        for step in (10, 1_000_000):
            run = train_watched(
                lambda: None, None, *SMALL, "train.steps=10", "log={mlflow: false, report: false}"
            )
            age(run, step)
            print(
                f"resuming after step {step:,}: "
                f"{statistics.median(seconds_to_resume(run, step) for _ in range(5)):.2f} s"
            )
