"""Tests the kernels on this machine's GPU, and times a layer and whole steps beside transformers.

    python benchmarks/check_gpu.py [PART ...] [key=value ...]

The parts are `kernels`, `layer`, `small`, `base`, `lora` and `sampling`, all by default.
`layer` also times Liger's and SonicMoE's kernels, where they are installed.
`lora` fine-tunes a random gpt-oss-20b from its MXFP4 files, which take 13 GB of the temporary
folder, under each `model.offload`. `sampling` is sampling_gpu.py.

Each part has a process of its own. One that lacks a package or the memory is skipped.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[1]
sys.path[:0] = str(ROOT), str(ROOT / "kernels"), str(ROOT / "benchmarks")

COLUMNS = "part", "what", "result", "tokens/s", "x ours", "MFU", "memory, GB"
ROUNDS = 5


class Skipped(Exception):
    pass


def need(*packages, gigabytes=0):
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Skipped(f"needs {', '.join(missing)}")
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        raise Skipped(f"needs {gigabytes} GB of free GPU memory")


def kernels(_):
    need("pytest", "transformers", "triton")
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        # Without the suite's own set-up and options, which need further packages.
        options = "-q", "-c", "/dev/null", "--rootdir=.", "--confcutdir=tests/kernels"
        for_other_hardware = "test_compilation.py", "test_other_processors.py"
        tests = "tests/kernels", *(f"--ignore=tests/kernels/{name}" for name in for_other_hardware)
        command = sys.executable, "-m", "pytest", *options, *tests, f"--junitxml={report.name}"
        paths = "-o", f"pythonpath={ROOT / 'kernels'}"
        status = subprocess.run([*command, *paths], cwd=ROOT, stdout=sys.stderr).returncode
        counts = ElementTree.parse(report.name).find("testsuite").attrib
    failed = int(counts["failures"]) + int(counts["errors"])
    return [(f"{counts['tests']} tests", f"FAILED: {failed}" if status else "passed")]


def layer(shape, _):
    need("transformers", gigabytes=20 if shape == "gpu" else 0)
    from moe_train_kernels.bench import SHAPES, bench_device, bench_layers
    from moe_train_kernels.other_kernels import PROJECTS, why_not

    timings = list(bench_layers([shape], ROUNDS, {}))
    rows = [figures(f"{t.case}: {t.contestant}", t, SHAPES[shape].tokens) for t in timings]
    for name, project in PROJECTS.items():
        if project.package not in {timing.contestant for timing in timings}:
            reason = why_not(name, *bench_device()) or "it failed its self-check, as logged above"
            rows.append((project.package, f"skipped: {reason}"))
    return rows


def steps(preset, micro_batch, gigabytes, overrides):
    need("transformers", "accelerate", "pydantic", gigabytes=0 if overrides else gigabytes)
    from moe_train.tools.bench.benchmark import bench_in_turn
    from moe_train.training.request import read_request

    batch = f"train={{batch_size: {4 * micro_batch}, micro_batch_size: {micro_batch}}}"
    quiet = "log={mlflow: false, diag_steps: 0}", "train={precision: bf16, tokens: null}"
    request = read_request(
        preset, (batch, *quiet, "data.train=builtin", "train.steps=100", *overrides)
    )
    timings = list(bench_in_turn(request, ROUNDS))
    tokens = request.draft.config.train.batch_size * request.draft.config.data.seq_len
    return [figures(timing.contestant, timing, tokens) for timing in timings]


def lora(layers, overrides):
    need("transformers", "accelerate", "pydantic", gigabytes=0 if layers else 20)
    from large_models import JOB, write_texts
    from random_models import write_cached

    import moe_train

    rows, losses = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_cached("gpt-oss-20b", folder, layers)
        job = f"model.pretrained={model}", *JOB, *write_texts(folder), "train.steps=6", *overrides
        for offload in "none", "cpu", "disk":
            settings = *job, f"model.offload={offload}", f"run.dir={folder / offload}"
            steps, peak = fine_tune(settings, folder / offload)
            planned = moe_train.plan(None, *settings, ranks=1).memory["single"].total
            speed = statistics.median(step["train/tokens_per_sec"] for step in steps[1:])
            losses.append([step["train/loss"] for step in steps])
            result = f"{steps[-1]['train/tokens'] / speed * 1e3:,.1f} ms"
            if losses[-1] != losses[0]:
                result = f"FAILED: the losses are {losses[-1]}, not {losses[0]}"
            memory = f"{peak / 1e9:.2f} (plan: {planned / 1e9:.2f})"
            rows.append((f"model.offload={offload}", result, f"{speed:,.0f}", "", "", memory))
    return rows


def fine_tune(settings, folder):
    """Return a run's logged steps, and the most memory that it took on the GPU."""
    from large_models import logged_steps

    import moe_train
    from moe_train.loading.materialization import collect_dropped

    collect_dropped()
    torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(sys.stderr):
        moe_train.train(None, *settings, "train.deterministic=true")
    return logged_steps(folder), torch.cuda.max_memory_allocated()


def sampling(layers, _):
    need("transformers", "accelerate", "pydantic", gigabytes=0 if layers else 16)
    from sampling_gpu import comparisons

    rows = []
    for sequences, rates, fault in comparisons(layers):
        for way, rate in rates.items():
            result = f"{sequences / rate * 1e3:,.1f} ms"
            if fault and way == "graphs":
                result = f"FAILED: {fault}"
            ratio = f"{rates['graphs'] / rate:.2f}"
            rows.append((f"{sequences} at once: {way}", result, f"{rate:,.0f}", ratio))
    return rows


def figures(what, timing, tokens):
    speeds = f"{timing.seconds * 1e3:,.1f} ms", f"{tokens / timing.seconds:,.0f}"
    ratios = f"{timing.ratio:.2f}", f"{timing.share_of_peak:.0%}"
    return what, *speeds, *ratios, f"{timing.memory / 1e9:.2f}"


def rows_of(part, overrides):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(part, overrides).result()
        except Skipped as reason:
            return [("", f"skipped: {reason}")]
        except ImportError as error:  # a package that is there, but too old
            return [("", f"skipped: {error}")]
        except Exception as error:  # noqa: BLE001  (the other parts go on)
            traceback.print_exc()
            return [("", f"FAILED: {str(error).strip().splitlines()[0]}")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="parts, and key=value overrides for the steps")
    parser.add_argument("--shape", default="gpu", help="of the layer")
    parser.add_argument("--layers", type=int, help="in `lora` and `sampling`; default: all")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    arguments = parser.parse_intermixed_args()
    parts = {
        "kernels": kernels,
        "layer": partial(layer, arguments.shape),
        "small": partial(steps, "small", 16, 16),
        "base": partial(steps, "base", 4, 36),
        "lora": partial(lora, arguments.layers),
        "sampling": partial(sampling, arguments.layers),
    }
    overrides = tuple(word for word in arguments.words if "=" in word)
    names = [word for word in arguments.words if "=" not in word] or list(parts)
    if not set(names) <= parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU; `moe-train doctor` says why")

    started, rows = time.monotonic(), [COLUMNS, ["---"] * len(COLUMNS)]
    for name in names:
        print(f"{name}...", file=sys.stderr, flush=True)
        rows += [(name, *row, "", "", "", "")[:7] for row in rows_of(parts[name], overrides)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    text = "\n".join([f"{title}, {time.monotonic() - started:.0f} s", "", *lines, ""])
    print(text, end="")
    if arguments.out:
        arguments.out.write_text(text)
    sys.exit(any(row[2].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
