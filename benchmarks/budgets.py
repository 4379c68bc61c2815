"""How closely the controllers hold a path budget, or a mean k, in runs of 300 steps.

python benchmarks/budgets.py
"""

import contextlib
import io
import statistics
import tempfile

import moe_train
from moe_train.analysis.report.history import read_history

SETTINGS = "train.steps=300", "eval.every=0", "log={every: 1, mlflow: false, report: false}"
SETTLED_AFTER = 200  # the warm-up, and then the noise
CASES = [
    *(
        ("paths", "paths/cost", f"model.paths={{budget: {budget}, warmup_steps: {warm_up}}}")
        for warm_up in (0, 100)
        for budget in (0.5, 0.75, 1.25)
    ),
    ("tiny", "moe/experts_per_token", "model.moe.router=relu"),
    ("tiny", "moe/experts_per_token", "model.moe.router=expert_choice"),
]

if __name__ == "__main__":
    for preset, metric, override in CASES:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            run = moe_train.train(preset, *SETTINGS, override, f"run.dir={folder}")
            values = read_history(run.dir).series[metric][1][SETTLED_AFTER:]
        line = f"mean {statistics.fmean(values):.3f}, deviation {statistics.stdev(values):.3f}"
        if cost := run.metrics.get("val/path_cost"):
            line += f", in validation {cost:.3f}"
        print(f"{override}: {line}; validation loss {run.metrics['val/loss']:.3f}", flush=True)
