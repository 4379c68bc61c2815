"""LoRA on random models with the shapes and files of gpt-oss-20b and Qwen3-30B-A3B-FP8.

python benchmarks/large_models.py FOLDER [MODEL ...] [--layers N] [--offload MODE ...] [key=value]

The models, of 13 and 31 GB, are written to FOLDER as to a hub cache, and stay there. Each command
has a process of its own. Files that fit in memory are read into the page cache first. `peak` counts
mapped pages too, and `own` does not. Linux only.
"""

import argparse
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from random_models import MODELS, config_of, tensors_of, write_cached

OFFLOADS = {"gpt-oss-20b": ["none", "disk"], "qwen3-30b-a3b-fp8": ["auto"]}
STEPS, BATCH, LENGTH = 3, 2, 256
NEW_TOKENS = 8
JOB = (
    f"train={{lora: {{rank: 8}}, steps: {STEPS}, batch_size: {BATCH}}}",
    f"data.seq_len={LENGTH}",
    "log={every: 1, mlflow: false, sample_tokens: 0}",
)
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
PIECE = 2**24


class Usage(NamedTuple):
    seconds: float
    peak: int  # resident bytes
    own: int  # the most of those that no file backs, as sampled
    read: int  # bytes from the disk
    seen_after: float | None  # seconds until the watched event

    def __str__(self):
        return (
            f"{self.seconds:.0f} s, peak {self.peak / 1e9:.2f} GB, own {self.own / 1e9:.2f} GB, "
            f"{self.read / 1e9:.1f} GB from the disk"
        )


def command(log, *arguments, watch=lambda: False):
    """Run moe-train, and note when `watch` first holds."""
    began = time.perf_counter()
    with log.open("w") as out:
        line = [sys.executable, "-m", "moe_train", *map(str, arguments)]
        process = subprocess.Popen(line, stdout=out, stderr=out)
    own = 0
    seen_after = None
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        own = max(own, anonymous_bytes(process.pid))
        if seen_after is None and watch():
            seen_after = time.perf_counter() - began
        time.sleep(0.05)
    _, status, usage = ended
    if status:
        sys.exit(f"{log.read_text()}\nmoe-train {arguments[0]} failed")
    seconds = time.perf_counter() - began
    return Usage(seconds, usage.ru_maxrss * 1024, own, usage.ru_inblock * 512, seen_after)


def anonymous_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def write_texts(folder):
    """Write random words to train on, and one short document to validate on."""
    draw = random.Random(0)

    def document(length):
        words = (draw.choices(string.ascii_lowercase, k=draw.randint(2, 9)) for _ in range(length))
        return json.dumps({"text": " ".join(map("".join, words))}) + "\n"

    (folder / "train.jsonl").write_text("".join(document(200) for _ in range(32)))
    (folder / "val.jsonl").write_text(document(12))
    return f"data.train={folder}/train.jsonl", f"data.val={folder}/val.jsonl"


def read_through(path, limit=None):
    """Read a file, or its first bytes, and return the bytes a second."""
    size = min(path.stat().st_size, limit or sys.maxsize)
    buffer = bytearray(PIECE)
    began = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        for _ in range(0, size, PIECE):
            file.readinto(buffer)
    return size / (time.perf_counter() - began)


def disk_rate(path):
    """Return the bytes a second at which the disk gives a file that is not cached."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return read_through(path, 2 * 10**9)


def added_bytes(run, model):
    """Return the room that a run takes, beyond what it shares with the model."""
    shared = {path.stat().st_ino for path in model.iterdir()}
    files = {path.stat().st_ino: path.stat() for path in run.rglob("*") if path.is_file()}
    return sum(file.st_blocks * 512 for inode, file in files.items() if inode not in shared)


def logged_steps(run):
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if "train/tokens_per_sec" in row]


def train(model, run, settings):
    """Train, print what it took, and return the median seconds of a step."""
    arguments = "train", f"model.pretrained={model}", f"run.dir={run}", *JOB, *settings
    usage = command(run.with_suffix(".log"), *arguments, watch=lambda: logged_steps(run))
    steps = logged_steps(run)
    tokens = steps[0]["train/tokens"]
    seconds = [tokens / step["train/tokens_per_sec"] for step in steps]
    arithmetic = seconds[0] * steps[0]["train/mfu"]
    print(f"  train         {usage}")
    print(f"  first step    begins after {usage.seen_after - seconds[0]:.1f} s")
    print(f"  steps         {', '.join(f'{each:.1f}' for each in seconds)} s")
    print(f"  arithmetic    {arithmetic:.1f} s a step, at the peak of an fp32 matmul")
    print(f"  loss          {', '.join(format(step['train/loss'], '.4f') for step in steps)}")
    print(f"  routing       busiest expert {steps[0]['moe/max_load']:.1f}x its even share")
    print(f"  run folder    adds {added_bytes(run, model) / 1e9:.2f} GB", flush=True)
    return statistics.median(seconds)


def generate(run):
    options = "--prompt=In a mixture of experts", "--temperature=0"
    log = run.with_suffix(".log")
    first = command(log, "generate", run, *options, "--max-new-tokens=1")
    more = command(log, "generate", run, *options, f"--max-new-tokens={1 + NEW_TOKENS}")
    print(f"  generate      {1 + NEW_TOKENS} tokens: {more}")
    later = (more.seconds - first.seconds) / NEW_TOKENS
    print(f"                the first after {first.seconds:.0f} s, then {later:.2f} s each")


def print_disk_limits(name, layers, rate):
    """Print how long the disk needs for the experts, if none of them is cached."""
    config = config_of(name, layers)
    size = sum(tensor.nbytes for tensor in tensors_of(name, config) if ".experts." in tensor.key)
    count = config.get("num_experts") or config["num_local_experts"]
    token = size * config["num_experts_per_tok"] / count
    print(
        f"  disk          {rate / 1e9:.2f} GB/s: {2 * size / rate:.1f} s a step to read all "
        f"experts forward and backward, and {token / rate:.2f} s for one token's"
    )


def measure(name, options, settings):
    model = write_cached(name, options.folder.absolute(), options.layers)
    files = sorted(model.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in files)
    layers = config_of(name, options.layers)["num_hidden_layers"]
    print(f"{name}, {layers} layers, {size / 1e9:.2f} GB of files, {MEMORY / 1e9:.0f} GB of memory")
    print_disk_limits(name, options.layers, disk_rate(files[0]))
    baseline = None
    for offload in options.offload or OFFLOADS[name]:
        if size < 0.7 * MEMORY:
            for path in files:
                read_through(path)
        print(f"model.offload={offload}", flush=True)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            run = Path(scratch, "run").absolute()
            texts = write_texts(run.parent)
            step = train(model, run, [*texts, f"model.offload={offload}", *settings])
            if baseline:
                print(f"  a step takes  {step / baseline:.2f} of the first mode's time")
            baseline = baseline or step
            if not options.no_generate:
                generate(run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; default: both")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--offload", nargs="+", metavar="MODE", help="values of model.offload")
    parser.add_argument("--no-generate", action="store_true")
    overrides = [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    for name in options.models or MODELS:
        measure(name, options, overrides)
