"""LoRA on a real MoE, beside transformers with peft. It downloads the model, 2.7 GB.

    python benchmarks/finetune.py [PART ...] [key=value ...]

The parts, all by default:

    speed       four steps, beside peft on `grouped_mm` with and without the allocator setting
    eager       the same for peft's `eager` experts, which are slower
    quality     30 steps, beside peft
    quantized   30 smaller steps, on frozen weights of 16, 8 and 4 bits
    auxiliary   30 steps, with and without our auxiliary losses

Each row is one process, so its time, memory and loss belong together. A first step is not timed.
"""

import contextlib
import io
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

JOB = (
    "model.pretrained=ibm-granite/granite-3.1-1b-a400m-instruct",
    "train={lora: {rank: 8}, batch_size: 4}",
    "data={train: builtin, seq_len: 256, val_fraction: 0.003}",
    "optim={warmup_steps: 3, weight_decay: 0.1}",
    "log={every: 1, mlflow: false, report: false, sample_tokens: 0}",
)
SPEED = "train/tokens_per_sec"
BRIEF = "train.steps=4", "checkpoint.every=2", "log.diag_steps=0"
SMALL = "train.batch_size=2", "data.seq_len=128"


def ours(*overrides):
    import moe_train

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = moe_train.train(None, *JOB, *overrides, f"run.dir={folder}/run")
        lines = list(map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines()))
        config = moe_train.load_config(run.dir / "config.yaml")
        tokens = config.train.batch_size * config.data.seq_len
        files = [path.stat() for path in run.dir.glob("*/step-*/**/*") if path.is_file()]
        status = json.loads((run.dir / "status.json").read_text())
        saves = len(list(run.dir.glob("checkpoints/step-*")))
    return {
        "seconds": [tokens / line[SPEED] for line in lines if SPEED in line],
        "loss": run.metrics["val/loss"],
        "drift": run.metrics["val/routing_drift"],
        "alarms": len(status["alarms"]),
        "saved": sum(file.st_size for file in files if file.st_nlink == 1) / saves / 1e9,
    }


def peer(experts, tuned_allocator, *overrides):
    from moe_train_kernels.machine import keep_freed_memory
    from tests.support.peft_peer import Peer

    if tuned_allocator:
        keep_freed_memory(2**27)
    stock = Peer(*JOB, *overrides, experts=experts)
    return {"seconds": [seconds for _, seconds in stock.steps()], "loss": stock.validation_loss()}


def with_peak(contestant, *arguments):
    return contestant(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def show(name, contestant, *arguments):
    """In a process of its own, so that the peak is its own and includes loading."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found, peak = pool.submit(with_peak, contestant, *arguments).result()
    step = statistics.median(found["seconds"][1:])
    own = "{alarms:>8}{drift:>8.1%}{saved:>16.2f}".format(**found) if "alarms" in found else ""
    print(f"{name:<40}{step:>8.2f}{peak / 1e9:>9.2f}{found['loss']:>10.4f}{own}", flush=True)


def show_peers(experts, *overrides):
    show(f"peft, {experts}", peer, experts, False, *overrides)
    show(f"peft, {experts}, our allocator setting", peer, experts, True, *overrides)


def speed(*overrides):
    show("moe-train", ours, *BRIEF, *overrides)
    show_peers("grouped_mm", *BRIEF, *overrides)


def eager(*overrides):
    show_peers("eager", *BRIEF, *overrides)


def quality(*overrides):
    overrides = "train.steps=30", "checkpoint.every=15", *overrides
    show("moe-train", ours, *overrides)
    show("peft, grouped_mm, our allocator setting", peer, "grouped_mm", True, *overrides)


def quantized(*overrides):
    for form in ("null", "int8", "nf4"):
        own = *SMALL, "train.steps=30", "checkpoint.every=15", f"model.quantize={form}"
        show(f"model.quantize={form}", ours, *own, *overrides)


def auxiliary(*overrides):
    for weights in ("{load: 0, z: 0}", "{load: 0.01, z: 0.001}"):
        own = "train.steps=30", "checkpoint.every=15", f"balance={weights}"
        show(f"balance={weights}", ours, *own, *overrides)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, eager, quality, quantized, auxiliary)}
    settings = [argument for argument in sys.argv[1:] if "=" in argument]
    print(f"{'s/step':>48}  peak GB  val loss  alarms   drift GB a checkpoint")
    for name in [argument for argument in sys.argv[1:] if "=" not in argument] or parts:
        parts[name](*settings)
