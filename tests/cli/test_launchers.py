"""The real launchers, each starting launch/train.py."""

import subprocess
import sys
from pathlib import Path

import pytest

import moe_train
from tests.support.ranks import free_port
from tests.support.runs import REPOSITORY, series

SCRIPT = REPOSITORY / "launch/train.py"
ZERO2 = "--deepspeed", REPOSITORY / "ds_configs/zero2.json"


def launch(program, *arguments):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("command", "engine", "ranks"),
    [
        (["deepspeed", "--num_gpus", 2, "--master_port", "PORT", SCRIPT, *ZERO2], "ZeRO-2", 2),
        (["accelerate", "launch", SCRIPT], "Accelerate, one process", 1),
    ],
    ids=["deepspeed", "accelerate"],
)
def test_a_launcher_gives_the_losses_of_one_process(command, engine, ranks, quick):
    expected = series(moe_train.train(None, *quick).dir, "train/loss")
    done = launch(*(free_port() if x == "PORT" else x for x in command), *quick, "run.dir=run")
    assert done.returncode == 0, done.stderr
    assert f"{engine}\n  ranks       {ranks} " in done.stdout
    assert done.stdout.count("[step] 5/5") == 1
    assert series("run", "train/loss") == pytest.approx(expected, abs=1e-5)
