"""The real launchers, each starting launch/train.py."""

import subprocess
import sys
from pathlib import Path

import pytest

import moe_train
from tests.support.ports import reserved_port
from tests.support.runs import REPOSITORY, series

SCRIPT = REPOSITORY / "launch/train.py"
ZERO2 = "--deepspeed", REPOSITORY / "ds_configs/zero2.json"


def launch(program, *arguments):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def only_in_matrix(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)


ACCELERATE = "accelerate", "launch", "--main_process_port", "PORT"
TWO = "--num_processes", 2, SCRIPT


@pytest.mark.parametrize(
    ("command", "engine", "ranks"),
    [
        pytest.param(
            ["deepspeed", "--num_gpus", 2, "--master_port", "PORT", SCRIPT, *ZERO2],
            "ZeRO-2",
            2,
            id="deepspeed",
        ),
        pytest.param([*ACCELERATE, "--multi_gpu", *TWO], "DDP", 2, id="multi_gpu"),
        only_in_matrix([*ACCELERATE, SCRIPT], "one process", 1, id="accelerate"),
        only_in_matrix([*ACCELERATE, "--use_fsdp", *TWO], "FSDP2", 2, id="use_fsdp"),
        only_in_matrix(
            [*ACCELERATE, "--use_deepspeed", "--zero_stage", 3, *TWO],
            "ZeRO-3",
            2,
            id="use_deepspeed",
        ),
        *(
            only_in_matrix(
                [*ACCELERATE, "--config_file", REPOSITORY / f"launch/accelerate/{name}", SCRIPT],
                engine,
                2,
                id=name,
            )
            for name, engine in {
                "ddp.yaml": "DDP",
                "fsdp2.yaml": "FSDP2",
                "deepspeed.yaml": "ZeRO-2",
            }.items()
        ),
        only_in_matrix(
            ["torchrun", "--master-port", "PORT", "--nproc-per-node", 2, SCRIPT, "--fsdp"],
            "FSDP2",
            2,
            id="torchrun",
        ),
    ],
)
def test_a_launcher_gives_the_losses_of_one_process(command, engine, ranks, quick):
    expected = series(moe_train.train(None, *quick).dir, "train/loss")
    done = launch(*(reserved_port() if x == "PORT" else x for x in command), *quick, "run.dir=run")
    assert done.returncode == 0, done.stderr
    assert f"{engine}\n  ranks       {ranks} " in done.stdout
    assert "Warning:" not in done.stderr
    assert done.stdout.count("[step] 5/5") == 1
    assert series("run", "train/loss") == pytest.approx(expected, abs=1e-5)
