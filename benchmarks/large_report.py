"""Times the report of a made-up run of 100,000 logged steps, with 32 layers of 128 experts."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import moe_train
from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import to_yaml
from moe_train.tracking.loads import append_loads
from moe_train.tracking.status import Status

STEPS, LAYERS, EXPERTS = 100_000, 32, 128
FIGURES = [
    "entropy",
    "load_entropy",
    "max_load",
    "dead_experts",
    "dropped",
    "logit_size",
    "experts_per_token",
]
COMPONENTS = ["total", "embedding", "attention", "router", "experts", "norm", "output"]


def write_run(folder: RunFolder) -> None:
    """Loads that wander at random, which compress worse than real ones."""
    config = moe_train.load_config(
        "large", f"model={{layers: {LAYERS}, moe: {{experts: {EXPERTS}}}}}"
    )
    folder.config.write_text(to_yaml(config.model_dump(mode="json")))
    Status(steps=STEPS, flops_per_token=10**10, outcome="finished").save(folder)
    names = ["train/loss", "train/tokens_per_sec", *(f"moe/{figure}" for figure in FIGURES)]
    names += [f"{kind}/{part}" for kind in ("grad", "grad_clipped") for part in COMPONENTS]
    names += [f"moe/layer_{layer}/{figure}" for figure in FIGURES for layer in range(LAYERS)]
    rng = np.random.default_rng(0)
    with folder.metrics.open("w") as log:
        for step in range(1, STEPS + 1):
            values = dict(zip(names, rng.random(len(names)).tolist(), strict=True))
            log.write(json.dumps({"step": step, "train/tokens": step * 2**22, **values}) + "\n")
            if step % 500 == 1:
                load = rng.lognormal(size=(LAYERS, EXPERTS))
            append_loads(folder.loads, step, list(range(LAYERS)), {}, load)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        run = RunFolder(Path(root))
        write_run(run)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "moe_train", "report", root], check=True)
        sizes = (
            f"{p.name} {p.stat().st_size / 1e6:,.1f} MB"
            for p in (run.metrics, run.loads, run.report)
        )
        print(f"{time.perf_counter() - started:.1f} s; {', '.join(sizes)}")
