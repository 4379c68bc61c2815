"""What logging and diagnostics cost, as a share of a step of `moe-train bench`'s model.

    python benchmarks/overhead.py

It times them directly over steps 31 to 70, since the difference between two runs would be lost in
the noise. The MLflow process's CPU time counts in full, as if it stopped the step.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import moe_train
from moe_train.models.moe import auxiliary
from moe_train.tools.bench.benchmark import STEP_SETTINGS
from moe_train.training import step, trainer
from moe_train.training.callbacks.callback import Run
from moe_train.training.callbacks.progress import Progress

FIRST, LAST = 31, 70
spent: Counter[str] = Counter()
marks: dict[int, Counter[str]] = {}


def timed(owner: Any, name: str, label: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    def wrapper(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        spent[label] += time.perf_counter() - started
        return result

    setattr(owner, name, wrapper)


def children_cpu_seconds() -> float:
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in children]
    return sum(int(f[11]) + int(f[12]) for f in fields) / os.sysconf("SC_CLK_TCK")


def mark(_: Progress, run: Run) -> None:
    marks[run.step] = Counter({**spent, "MLflow's process": children_cpu_seconds()})


if __name__ == "__main__":
    timed(trainer, "run_step", "step")
    timed(step, "measure", "norms and totals")
    timed(auxiliary, "usages_of", "routing statistics")
    timed(Progress, "on_step", "logging")
    Progress.before_step = mark
    with tempfile.TemporaryDirectory() as folder:
        moe_train.train({}, *STEP_SETTINGS, f"train.steps={LAST + 1}", f"run.dir={folder}/run")
    costs = marks[LAST + 1] - marks[FIRST]
    whole = costs.pop("step")
    for label, seconds in [*costs.items(), ("all", costs.total())]:
        print(f"{label}: {seconds / whole:.2%}")
