"""`bench commands`: times each command from the start of its process to the end."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from moe_train.errors import TrainingError, UserError
from moe_train.files import anchored
from moe_train.progress import progress
from moe_train.tools.bench import peer_scripts
from moe_train.tools.bench.command_cases import CASES, Case
from moe_train.tools.bench.command_inputs import MOE_TRAIN, Inputs, write_tiny_model
from moe_train_kernels.machine import cache_root

REAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_MODELS = "tiny", "real"
_SCALES = {"small": 1, "large": 10}
_INTERFACES = "cli", "python"
_IMPORT = "import torch; from transformers import AutoModelForCausalLM, PreTrainedModel"
# What `keep_freed_memory` does for a run.
_ALLOCATOR_SETTING = {
    "MALLOC_MMAP_THRESHOLD_": str(2**27),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
}
_LINES_OF_ERROR = 5


class CommandTiming(NamedTuple):
    """The median seconds of one case. What was not timed is None."""

    case: str
    model: str
    input: str
    unit: float  # the time to import torch and transformers' model classes
    cli: float | None
    python: float | None
    peer: float | None
    growth: float | None = None  # of our time, from the small input to this large one

    @property
    def seconds(self) -> float:
        """The command's time or, if only that was timed, the function's."""
        seconds = self.cli or self.python
        assert seconds is not None
        return seconds


def bench_commands(words: Sequence[str], model: str, rounds: int) -> Iterator[CommandTiming]:
    """Time the rows that the words select. Where they name none of a kind, all are taken."""
    kinds = CASES, _MODELS, _SCALES, _INTERFACES
    known = [name for kind in kinds for name in kind]
    if unknown := [word for word in words if word not in known]:
        raise UserError(f"bench commands has no {unknown[0]}; choose among {', '.join(known)}")
    cases, models, sizes, interfaces = (
        [name for name in kind if name in words] or list(kind) for kind in kinds
    )
    selected = [
        (case, kind)
        for kind in models
        for case in cases
        if kind == "tiny" or not CASES[case].is_tiny_only
    ]
    if not selected:
        raise UserError(f"{cases[0]} is timed only on the tiny model; leave out `real`")
    return _timings(selected, sizes, interfaces, anchored(model), rounds)


def _timings(
    selected: Sequence[tuple[str, str]],
    sizes: Sequence[str],
    interfaces: Collection[str],
    real_model: str,
    rounds: int,
) -> Iterator[CommandTiming]:
    with tempfile.TemporaryDirectory(prefix="moe-train-bench-") as scratch:
        bench = _Workbench(Path(scratch), real_model)
        for name, kind in selected:
            case = CASES[name]
            small = None
            for size in sizes if case.unit else ["small"]:
                n = case.size * _SCALES[size]
                with progress(f"timing {name} on the {kind} model"):
                    times = bench.time(case, bench.inputs(kind, n), interfaces, rounds)
                described = f"{n:,} {case.unit}" if case.unit else ""
                cli, python, peer = map(times.get, (*_INTERFACES, "peer"))
                timing = CommandTiming(name, kind, described, times["unit"], cli, python, peer)
                yield timing._replace(growth=timing.seconds / small.seconds) if small else timing
                small = timing


class _Workbench:
    """A scratch folder in which processes start as a user's would.

    Each has an empty working folder and an empty token cache, but finds the kernels compiled, and
    the model in the page cache.
    """

    def __init__(self, folder: Path, real_model: str) -> None:
        self._folder = folder
        self._models = {"real": real_model}
        self._inputs: dict[tuple[str, int], Inputs] = {}
        self._cache = folder / "cache"
        self._cache.mkdir()
        kernels = cache_root().absolute() / "kernels"
        kernels.mkdir(parents=True, exist_ok=True)
        (self._cache / "kernels").symlink_to(kernels)

    def inputs(self, kind: str, n: int) -> Inputs:
        if kind not in self._models:
            self._models[kind] = write_tiny_model(self._folder / kind)
        if not any(known == kind for known, _ in self._inputs):  # to download it, and warm caches
            self._seconds([*MOE_TRAIN, "generate", self._models[kind], "--max-new-tokens=32"])
        if (kind, n) not in self._inputs:
            folder = self._folder / f"{kind}-{n}"
            self._inputs[kind, n] = Inputs(self._models[kind], n, folder, self._seconds)
        return self._inputs[kind, n]

    def time(
        self, case: Case, inputs: Inputs, interfaces: Collection[str], rounds: int
    ) -> dict[str, float]:
        """Return each contestant's median time. They take turns, to meet the same disturbances."""
        contestants = {"unit": partial(self._seconds, [sys.executable, "-c", _IMPORT])}
        if "cli" in interfaces:
            contestants["cli"] = partial(self._seconds, [*MOE_TRAIN, *inputs.words(case.command)])
        if "python" in interfaces:
            code = f"import moe_train\n{case.python.format_map(inputs)}"
            contestants["python"] = partial(self._seconds, [sys.executable, "-c", code])
        if case.peer:
            script = [sys.executable, "-P", peer_scripts.__file__, *inputs.words(case.peer)]
            contestants["peer"] = partial(self._seconds, script, _ALLOCATOR_SETTING)
        times = [{name: run() for name, run in contestants.items()} for _ in range(rounds)]
        return {name: median(each[name] for each in times) for name in contestants}

    def _seconds(self, command: list[str], variables: Mapping[str, str] = {}) -> float:
        if (self._cache / "tokens").exists():
            shutil.rmtree(self._cache / "tokens")
        with tempfile.TemporaryDirectory(dir=self._folder) as working_folder:
            started = time.perf_counter()
            done = subprocess.run(
                command,
                cwd=working_folder,
                env={**variables, **_without_trackers(), "MOE_TRAIN_CACHE": str(self._cache)},
                input=peer_scripts.PROMPT,
                capture_output=True,
                text=True,
            )
            seconds = time.perf_counter() - started
        if done.returncode:
            error = "\n".join(done.stderr.splitlines()[-_LINES_OF_ERROR:])
            raise TrainingError(f"{shlex.join(command)} failed:\n{error}")
        return seconds


def _without_trackers() -> dict[str, str]:
    """Return the environment, without what would send the timed runs to the user's MLflow."""
    return {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
