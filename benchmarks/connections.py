"""Times a training step with each kind of connections, against the plain model's on the same rows.

python benchmarks/connections.py
"""

import statistics
import time
from collections.abc import Iterator
from itertools import count

import torch

from moe_train import LossScale
from moe_train.engines.distributed.host import tune_allocator, tune_process
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.initial_weights import initialize
from moe_train.training.batches import CorpusBatches
from moe_train.training.build import build_engine, build_parts
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from moe_train.training.step import run_step, step_settings

# By preset: its rounds, and the overrides of its cases. The first case is the plain model.
CASES = {
    "layers": (40, ["kind=none", "mixing=head", "mixing=stream"]),
    "heads": (7, ["kind=none", "predictor=encoder", "predictor=static"]),
}
WARM_UP = 2


def step_seconds(preset: str, override: str) -> Iterator[float]:
    request = read_request(preset, [override])
    tune_process(request.draft)
    ranks = Ranks(torch.device("cpu"))
    plan = resolve(request, ranks)
    tune_allocator(plan.workload)
    config = plan.config
    parts = build_parts(plan, ranks)
    source = CorpusBatches(plan.workload, plan.corpus.train)
    engine = build_engine(parts.model, plan.workload, ranks)
    initialize(parts.model, engine.weights(), config, parts.weights.tensor)
    for step in count(1):
        batches = source.read(step, 0)
        settings = step_settings(config, step, plan.steps, engine, LossScale())
        started = time.perf_counter()
        with parts.objective.at(step, plan.steps):
            run_step(engine, parts.objective, batches, settings)
        yield time.perf_counter() - started


if __name__ == "__main__":
    for preset, (rounds, overrides) in CASES.items():
        runs = [step_seconds(preset, f"model.connections.{override}") for override in overrides]
        times = [[next(run) for run in runs] for _ in range(WARM_UP + rounds)][WARM_UP:]
        for number, override in enumerate(overrides):
            seconds = statistics.median(own[number] for own in times)
            ratio = statistics.median(own[number] / own[0] for own in times)
            print(f"{preset} {override}: {1000 * seconds:,.0f} ms, {ratio:.2f}x", flush=True)
