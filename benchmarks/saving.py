"""How long a save stalls training, for a model of about 200M parameters with AdamW's state.

    python benchmarks/saving.py [key=value ...]

The stall is the time between steps. A save in the background also slows the steps beside it, if it
has no core of its own, so the cost is the whole time that a save adds to a run without any.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time

import moe_train

STEPS, EVERY = 18, 6
SETTINGS = (
    "model={hidden_size: 512, layers: 8, heads: 8, moe: {experts: 32, expert_size: 512}}",
    "data={train: 'builtin:reference', seq_len: 256, val_fraction: 0.005}",
    f"train={{steps: {STEPS}, batch_size: 4, callbacks: ['__main__:Clock']}}",
    "log={diag_steps: 0, sample_tokens: 0, mlflow: false, report: false, peak_tflops: 1}",
    "checkpoint={keep: 1, keep_best: false}",
    "eval.every=0",
    "dynamics.enabled=false",
)
starts, durations = [], []


class Clock(moe_train.Callback):
    def before_step(self, run):
        starts.append(time.perf_counter())

    def on_step(self, run, result):
        durations.append(run.seconds)


def measure(*overrides):
    """Seconds between steps, and in all, from the second step up to the last."""
    starts.clear()
    durations.clear()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        moe_train.train(None, *SETTINGS, *overrides, *sys.argv[1:], f"run.dir={folder}/run")
    whole = starts[-1] - starts[1]
    return whole - sum(durations[1:-1]), whole, statistics.median(durations)


if __name__ == "__main__":
    saves = (STEPS - 2) // EVERY
    print(f"{moe_train.plan(None, *SETTINGS, *sys.argv[1:]).total_parameters:,} parameters")
    idle, plain, step = measure("checkpoint.every=0")
    print(f"a step takes {step:.2f} s")
    for background in ("false", "true"):
        between, whole, _ = measure(f"checkpoint={{every: {EVERY}, background: {background}}}")
        stall, cost = (between - idle) / saves, (whole - plain) / saves
        print(f"background={background}: a save stalls for {stall:.2f} s, and costs {cost:.2f} s")
