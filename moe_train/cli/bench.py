"""Time dynamic paths, and compare an MoE layer and a step with transformers and DeepSpeed."""

import argparse
from functools import partial

import moe_train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[layer|paths|step] key=value",
        help="which benchmark to run (default: all), then overrides for the step's config",
    )
    parser.add_argument(
        "--shapes",
        metavar="A,B",
        action="extend",
        type=lambda text: text.split(","),
        help="layer shapes to time: coarse, fine, finer or gpu",
    )
    parser.add_argument("--rounds", metavar="N", type=int, default=9, help="default: 9")


def run(settings: list[str], shapes: list[str] | None, rounds: int) -> None:
    from moe_train_kernels.bench import HEADER

    names_a_benchmark = settings and "=" not in settings[0]
    bench = partial(moe_train.bench, rounds=rounds)
    if names_a_benchmark:
        benchmarks = [bench(*settings, shapes=shapes)]
    else:
        benchmarks = [
            bench("layer", shapes=shapes),
            bench("paths", shapes=shapes),
            bench("step", *settings),
        ]
    for timings in benchmarks:
        print(HEADER, flush=True)
        for timing in timings:
            print(timing, flush=True)
        print()
