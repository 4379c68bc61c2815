"""`moe_train.bench`."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from moe_train.config.schema import Config
from moe_train.config.tree import flatten, parse_override
from moe_train.errors import TrainingError, UserError
from moe_train.models.counts import flops_per_token
from moe_train.records import DTYPES
from moe_train.tools.bench import contestants
from moe_train.tracking.mlflow_link import FINAL_WAIT_SECONDS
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
    part: str, *overrides: str, shapes: Sequence[str] | None = None, rounds: int = 9
) -> Iterator[Timing]:
    """Time the `layer`, its `paths` or the whole `step`, as `moe-train bench` does.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        overrides: `key=value` changes to the step's config.
        shapes: of the layer, from coarse, fine, finer and gpu.
    """
    if part not in ("layer", "paths", "step") or (part != "step" and overrides):
        raise UserError("bench takes layer, paths or step, and only step takes key=value overrides")
    if rounds < 2 or not set(shapes or ()) <= SHAPES.keys():
        raise UserError(f"rounds must be at least 2, and shapes among {', '.join(SHAPES)}")
    if part == "step" and shapes:
        raise UserError(
            "shapes are for layer and paths; give step overrides such as model.layers=8"
        )
    given = {key for override in overrides for key in flatten(parse_override(override))}
    if replaced := given & {"run.dir", *contestants.ENDLESS}:
        raise UserError(f"bench step sets {min(replaced)} itself; --rounds gives its length")
    return _bench_step(overrides, rounds) if part == "step" else _bench_layers(part, shapes, rounds)


def _bench_layers(part: str, shapes: Sequence[str] | None, rounds: int) -> Iterator[Timing]:
    with ExitStack() as stack:  # in a new process, whose allocator is as it comes
        work = contestants.layers if part == "layer" else contestants.paths
        pipe = _start(stack, work, shapes, rounds)
        while timing := _receive(pipe, f"the {part} benchmark"):
            yield timing


def _bench_step(overrides: tuple[str, ...], rounds: int) -> Iterator[Timing]:
    """Each contestant has its own process, since the allocator setting is a process's."""
    request = read_request({}, (*STEP_SETTINGS, *overrides))
    if request.draft.config.is_fine_tune:
        raise UserError("bench step builds its models from scratch, with no pretrained weights")
    plan = complete_plan(plan_model(request))
    config = plan.config
    warm_up = max(3, config.log.diag_steps)
    at_peak = _seconds_at_peak(plan)
    for case, deepspeed in {"one process": None, "ZeRO-2": "zero2"}.items():
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stock = partial(_start, stack, contestants.stock, config, deepspeed)
            pipes = {
                "moe-train": _start_run(stack, config, deepspeed, folder),
                "transformers": stock(False),
                "transformers, allocator": stock(True),
            }
            times: dict[str, list[float]] = {name: [] for name in pipes}
            memory = {name: _receive(pipe, name)[1] for name, pipe in pipes.items()}
            for _ in range(warm_up + rounds):
                for name, pipe in pipes.items():
                    seconds, memory[name] = _step(pipe, name)
                    times[name].append(seconds)
        yield from summarise(case, {n: own[warm_up:] for n, own in times.items()}, memory, at_peak)


def bench_in_turn(request: Request, rounds: int) -> Iterator[Timing]:
    """One contestant after the other, for a model of which a GPU cannot hold two."""
    plan = complete_plan(plan_model(request))
    config = plan.config
    warm_up = max(3, config.log.diag_steps)
    at_peak = _seconds_at_peak(plan)
    times: dict[str, list[float]] = {}
    memory = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, start in {
            "moe-train": lambda stack: _start_run(stack, config, None, folder),
            "transformers": lambda stack: _start(stack, contestants.stock, config, None, True),
        }.items():
            with ExitStack() as stack:
                pipe = start(stack)
                _receive(pipe, name)
                steps = [_step(pipe, name) for _ in range(warm_up + rounds)][warm_up:]
            times[name], memory[name] = [seconds for seconds, _ in steps], steps[-1][1]
    return summarise(request.layers.default_name(config), times, memory, at_peak)


def _seconds_at_peak(plan: RunPlan) -> float:
    """That a step's FLOPs alone would take."""
    config = plan.config
    model, _ = plan.empty_model(config, plan.corpus.tokenizer)
    tokens = config.train.batch_size * config.data.seq_len
    peak = peak_flops(bench_device()[0], DTYPES[config.train.precision])
    return flops_per_token(model, config.data.seq_len) * tokens / peak


def _step(pipe: Connection, name: str) -> tuple[float, int]:
    time.sleep(_SECONDS_TO_SETTLE)
    pipe.send(None)
    seconds, memory = _receive(pipe, name)
    return seconds, memory


def _start_run(stack: ExitStack, config: Config, deepspeed: str | None, folder: str) -> Connection:
    """The run gets time to end by itself, or its feeder of MLflow would outlive its folder."""
    arguments = config, deepspeed, folder
    return _start(stack, contestants.ours, *arguments, seconds_to_end=2 * FINAL_WAIT_SECONDS)


def _start(
    stack: ExitStack, work: Any, *arguments: object, seconds_to_end: float = 0
) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, *arguments))
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    if seconds_to_end:
        stack.callback(process.join, seconds_to_end)
        stack.callback(ours.close)
    return ours


def _receive(pipe: Connection, name: str) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        raise TrainingError(f"{name} failed; its error is above") from None
