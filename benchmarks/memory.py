"""Compares `moe-train plan`'s memory estimate with a real run's peak, for 200M parameters.

python benchmarks/memory.py [LAYOUT ...]      # default: single zero3 zero3+ep2
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import moe_train
from moe_train.config.named_layouts import parse_layout

SCRIPT = Path(__file__).parents[1] / "launch/train.py"
SETTINGS = [
    "model={hidden_size: 512, layers: 8, heads: 8, moe: {experts: 32, expert_size: 480}}",
    "data.seq_len=256",
    "train={steps: 4, batch_size: 8}",
    "data.val_max_bytes=4000",
    "log={mlflow: false, sample_tokens: 4}",
]
UNITS = {"MB": 1e6, "GB": 1e9}


def measured_peak(layout: str) -> float:
    name, spread, _ = parse_layout(layout)
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = {"single": [], "ddp": [], "fsdp": ["--fsdp"]}.get(name, ["--deepspeed", name])
    with tempfile.TemporaryDirectory() as folder:
        own = [f"run.dir={folder}/run", f"train.expert_parallel={spread}"]
        command = [sys.executable, *(ranks if name != "single" else []), SCRIPT, *SETTINGS, *own]
        output = subprocess.check_output([*command, *flags], text=True)
    size, unit = re.findall(r"peak memory +([\d.]+) (\w+)", output)[0]
    return float(size) * UNITS[unit]


if __name__ == "__main__":
    plan = moe_train.plan(None, *SETTINGS, ranks=2)
    print(f"{plan.total_parameters:,} parameters")
    for layout in sys.argv[1:] or ["single", "zero3", "zero3+ep2"]:
        estimate, peak = plan.memory[layout].total, measured_peak(layout)
        figures = f"estimated {estimate / 1e9:.2f} GB, measured {peak / 1e9:.2f} GB"
        print(f"{layout}: {figures}, {estimate / peak - 1:+.0%}")
