"""Kills a run with SIGKILL at random moments, and checks that it ends as an unbroken run does.

    python benchmarks/kill_and_resume.py [--kills 30] [--seed 0] [key=value ...]

Half of the kills wait until a checkpoint is being written or deleted. MLflow is on throughout.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlflow import MlflowClient

SETTINGS = [
    "model={hidden_size: 64, layers: 2, dropout: 0.1}",
    "balance={bias_rate: 0.001, scope: global}",
    "data={train: 'builtin:reference', seq_len: 64}",
    "train={steps: 400, batch_size: 8}",
    "log={every: 1, diag_steps: 0, sample_tokens: 0}",
    "eval.every=7",
    "checkpoint={every: 3, keep: 2}",
]


def command(folder: Path, overrides: list[str]) -> list[str]:
    return [sys.executable, "-m", "moe_train", "train", *SETTINGS, *overrides, f"run.dir={folder}"]


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.*.partial"))


def kill_once(folder: Path, overrides: list[str], rng: random.Random, aim_at_save: bool) -> bool:
    """Returns whether the kill left a save unfinished."""
    with subprocess.Popen(command(folder, overrides), stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout
        if not any("run folder" in line for line in run.stdout):
            sys.exit("the run did not start")
        time.sleep(rng.uniform(0.3, 1.0))
        while aim_at_save and not is_saving(folder) and run.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.01))
        if run.poll() is not None:
            sys.exit("the run ended before it could be killed; ask for fewer kills")
        run.kill()
    return is_saving(folder)


def metrics(folder: Path) -> list[dict[str, float]]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [
        {k: v for k, v in line.items() if k not in ("train/tokens_per_sec", "train/mfu")}
        for line in lines
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    overrides = arguments.overrides
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        unbroken, killed = Path(root, "unbroken/run"), Path(root, "killed/run")
        subprocess.run(command(unbroken, overrides), check=True, stdout=subprocess.DEVNULL)
        in_saves = sum(
            kill_once(killed, overrides, rng, n % 2 == 0) for n in range(arguments.kills)
        )
        reached = metrics(killed)[-1]["step"]
        subprocess.run(command(killed, overrides), check=True, stdout=subprocess.DEVNULL)

        client = MlflowClient(f"sqlite:///{killed.parent}/mlflow.db")
        runs = client.search_runs([client.get_experiment_by_name("moe-train").experiment_id])
        history = client.get_metric_history(runs[0].info.run_id, "train/loss")
        losses = [(m["step"], m["train/loss"]) for m in metrics(unbroken) if "train/loss" in m]
        weights = [sorted(f.glob("checkpoints/step-*/model-*"))[-1] for f in (unbroken, killed)]
        checks = {
            "metrics.jsonl is the same": metrics(killed) == metrics(unbroken),
            "the weights are the same": weights[0].read_bytes() == weights[1].read_bytes(),
            "MLflow has one run": len(runs) == 1,
            "MLflow has each loss once": sorted((m.step, m.value) for m in history) == losses,
        }
    print(f"{arguments.kills} kills in the first {reached} steps, {in_saves} of them inside a save")
    for check, passed in checks.items():
        print(f"{check}: {passed}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
