"""`moe_train.bench`: starts each contestant in a process of its own, and collects their times."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from moe_train.arguments import PathName
from moe_train.config.schema import Config
from moe_train.config.tree import flatten, parse_override
from moe_train.errors import TrainingError, UserError
from moe_train.models.counts import flops_per_token
from moe_train.records import DTYPES
from moe_train.tools.bench import contestants
from moe_train.tools.bench.commands import REAL_MODEL, CommandTiming, bench_commands
from moe_train.tools.bench.contestants import Measurement
from moe_train.tracking.feed import FINAL_WAIT_SECONDS
from moe_train.training.plan import RunPlan, complete_plan, plan_model
from moe_train.training.request import Request, read_request
from moe_train_kernels.bench import SHAPES, Timing, bench_device, summarise
from moe_train_kernels.machine import peak_flops

# The `fine` layer, four times over.
STEP_SETTINGS = (
    "model={hidden_size: 256, layers: 4, heads: 4, moe: {experts: 32, top_k: 4, expert_size: 128}}",
    "data={train: builtin, vocab_size: 8192, seq_len: 256}",
    "train={batch_size: 8, precision: fastest}",
)
_SECONDS_TO_SETTLE = 0.05  # idle OpenMP threads spin for a while, and would slow the next in turn


def bench(
    part: str,
    *overrides: str,
    shapes: Sequence[str] | None = None,
    rounds: int | None = None,
    model: PathName | None = None,
) -> Iterator[Timing] | Iterator[CommandTiming]:
    """Time the `layer`, its `paths`, the whole `step` or the `commands`, as `moe-train bench` does.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        overrides: `key=value` changes to the step's config. For `commands`, words that select
            rows, such as `eval`, `real`, `large` or `cli`.
        shapes: of the layer, from coarse, fine, finer and gpu.
        rounds: by default 9, or 3 for `commands`.
        model: the real one for `commands`: an MoE with a chat template. By default Granite.
    """
    if part == "commands":
        if shapes or (rounds is not None and rounds < 1):
            raise UserError("bench commands takes no shapes, and at least 1 round")
        return bench_commands(overrides, os.fspath(model or REAL_MODEL), rounds or 3)
    if model:
        raise UserError("only bench commands takes a model")
    rounds = 9 if rounds is None else rounds
    if part not in ("layer", "paths", "step") or (part != "step" and overrides):
        raise UserError(
            "bench takes layer, paths, step or commands, and only step takes key=value overrides"
        )
    if rounds < 2 or not set(shapes or ()) <= SHAPES.keys():
        raise UserError(f"rounds must be at least 2, and shapes among {', '.join(SHAPES)}")
    if part != "step":
        return _bench_layers(part, shapes, rounds)
    if shapes:
        raise UserError(
            "shapes are for layer and paths; give step overrides such as model.layers=8"
        )
    given = {key for override in overrides for key in flatten(parse_override(override))}
    if replaced := given & {"run.dir", *contestants.ENDLESS}:
        raise UserError(f"bench step sets {min(replaced)} itself; --rounds gives its length")
    return _bench_step(overrides, rounds)


def bench_in_turn(request: Request, rounds: int) -> Iterator[Timing]:
    """Time the step, one contestant after the other, for a model of which a GPU holds only one."""
    plan = complete_plan(plan_model(request))
    steps = _warm_up_steps(plan) + rounds
    measurements = {}
    for start in (_our_run, _transformers_loop):
        with start(plan.config, deepspeed=None) as contestant:
            contestant.wait_until_ready()
            measurements[contestant.name] = [contestant.step() for _ in range(steps)]
    return _summarise(request.layers.default_name(plan.config), measurements, plan)


def _bench_layers(part: str, shapes: Sequence[str] | None, rounds: int) -> Iterator[Timing]:
    """Time them in a new process, whose allocator is as it comes."""
    work = contestants.time_layers if part == "layer" else contestants.time_paths
    with _started(f"the {part} benchmark", work, shapes, rounds) as process:
        while timing := process.receive():
            yield timing


def _bench_step(overrides: tuple[str, ...], rounds: int) -> Iterator[Timing]:
    """Let the contestants take turns at each step, so that all meet the same disturbances."""
    request = read_request({}, (*STEP_SETTINGS, *overrides))
    if request.draft.config.is_fine_tune or request.draft.config.model.architecture:
        raise UserError("bench step builds our own model from scratch, with no pretrained weights")
    plan = complete_plan(plan_model(request))
    config = plan.config
    for case, deepspeed in {"one process": None, "ZeRO-2": "zero2"}.items():
        with (
            _our_run(config, deepspeed) as ours,
            _transformers_loop(config, deepspeed, tunes_allocator=False) as plain,
            _transformers_loop(config, deepspeed, name="transformers, allocator") as tuned,
        ):
            measurements: dict[str, list[Measurement]] = {}
            for contestant in (ours, plain, tuned):
                contestant.wait_until_ready()
                measurements[contestant.name] = []
            for _ in range(_warm_up_steps(plan) + rounds):
                for contestant in (ours, plain, tuned):
                    measurements[contestant.name].append(contestant.step())
        yield from _summarise(case, measurements, plan)


def _warm_up_steps(plan: RunPlan) -> int:
    return max(3, plan.config.log.diag_steps)


def _summarise(
    case: str, measurements: Mapping[str, list[Measurement]], plan: RunPlan
) -> Iterator[Timing]:
    warm_up = _warm_up_steps(plan)
    times = {
        name: [step.seconds for step in steps[warm_up:]] for name, steps in measurements.items()
    }
    memory = {name: steps[-1].peak_memory for name, steps in measurements.items()}
    return summarise(case, times, memory, _seconds_at_peak(plan))


def _seconds_at_peak(plan: RunPlan) -> float:
    """Return the time that a step's FLOPs alone would take."""
    config = plan.config
    device, _ = bench_device()
    model = plan.empty_model(config, plan.corpus.tokenizer).model
    tokens = config.train.batch_size * config.data.seq_len
    flops = flops_per_token(model, config.data.seq_len) * tokens
    return flops / peak_flops(device, DTYPES[config.train.precision])


class _Contestant(NamedTuple):
    """Our end of the pipe to a contestant's process."""

    name: str
    pipe: Connection

    def wait_until_ready(self) -> None:
        self.receive()

    def step(self) -> Measurement:
        time.sleep(_SECONDS_TO_SETTLE)
        self.pipe.send(None)
        measurement: Measurement = self.receive()
        return measurement

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            raise TrainingError(f"{self.name} failed; its error is above") from None


@contextmanager
def _our_run(config: Config, deepspeed: str | None) -> Iterator[_Contestant]:
    # The run gets time to end by itself, or its feeder of MLflow would outlive its folder.
    seconds_to_end = 2 * FINAL_WAIT_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        arguments = (config, deepspeed, folder)
        work = contestants.train_ours
        with _started("moe-train", work, *arguments, seconds_to_end=seconds_to_end) as contestant:
            yield contestant


def _transformers_loop(
    config: Config, deepspeed: str | None, tunes_allocator: bool = True, name: str = "transformers"
) -> AbstractContextManager[_Contestant]:
    return _started(name, contestants.train_transformers, config, deepspeed, tunes_allocator)


@contextmanager
def _started(
    name: str, work: Callable[..., None], *arguments: object, seconds_to_end: float = 0
) -> Iterator[_Contestant]:
    """Run `work` in a new process, since the allocator's setting is a whole process's."""
    context = multiprocessing.get_context("spawn")
    our_end, its_end = context.Pipe()
    process = context.Process(target=work, args=(its_end, *arguments))
    process.start()
    its_end.close()
    try:
        yield _Contestant(name, our_end)
    finally:
        if seconds_to_end:
            our_end.close()
            process.join(seconds_to_end)
        process.kill()
        process.join()
