"""The real launchers, each starting launch/train.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import moe_train
from tests.support.ports import reserved_port
from tests.support.runs import REPOSITORY, series, status_of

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
        only_in_matrix([*ACCELERATE, "--multi_gpu", *TWO], "DDP", 2, id="multi_gpu"),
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


@pytest.mark.matrix
def test_sigterm_to_the_deepspeed_launcher_saves_and_leaves_no_rank(quick):
    options = "--num_gpus", 2, "--master_port", reserved_port()
    arguments = *options, SCRIPT, *ZERO2, *quick, "train.steps=99999", "run.dir=run"
    command = [Path(sys.executable).with_name("deepspeed"), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert any("[step] 3/" in line for line in launcher.stdout)
        started = psutil.Process(launcher.pid).children(recursive=True)
        launcher.terminate()
        try:
            output, _ = launcher.communicate(timeout=60)  # until the last of them closes the pipe
        except subprocess.TimeoutExpired:
            for process in started:
                process.kill()
            raise
    assert "saved after SIGTERM" in output
    assert status_of("run")["outcome"] == "stopped"
    assert moe_train.evaluate("run")["step"] == max(series("run", "train/loss"))


FOLLOWER = """
import time
from moe_train.training.signals import StopRequest, following_launcher

with following_launcher(), (request := StopRequest()).listening():
    print("ready", flush=True)
    for _ in range(30):
        time.sleep(0 if request.signal else 0.05)
print(request.signal)
"""


@pytest.mark.parametrize(("name", "heard"), [("deepspeed", "15"), ("my_shell", "0")])
def test_a_rank_stops_when_a_launcher_above_it_ends_but_outlives_other_parents(name, heard):
    Path(name).write_text("import subprocess, sys; subprocess.run(sys.argv[1:])")
    Path("between.py").write_text(Path(name).read_text())
    command = [sys.executable, name, sys.executable, "between.py", sys.executable, "-c", FOLLOWER]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as top:
        assert top.stdout.readline() == "ready\n"
        top.kill()
        assert top.stdout.read().split() == [heard]


def test_our_variables_reach_a_hostfiles_nodes_and_tokens_do_not(tmp_path):
    # Like ssh, this stand-in runs the command without the caller's environment.
    Path("pdsh").write_text('#!/bin/bash\nshift 5; exec env -i bash -c "${*//%n/0}"\n')
    Path("pdsh").chmod(0o755)
    Path("hosts").write_text("localhost slots=1\n")
    Path(".deepspeed_env").write_text("MINE=1\n\nHF_HOME=/theirs")
    Path("show.py").write_text("import json, os; json.dump(dict(os.environ), open('seen', 'w'))")
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MOE_TRAIN_CACHE": "/shared/our cache",
        "HF_HOME": "/ours",
        "HF_TOKEN": "secret",
        "WANDB_API_KEY": "secret",
    }
    options = "--hostfile=hosts", "--force_multi", "--no_ssh_check", "--master_addr=127.0.0.1"
    subprocess.run(
        [REPOSITORY / "launch/deepspeed.sh", *options, "show.py"], env=environment, check=True
    )
    seen = json.loads(Path("seen").read_text())
    names = "MOE_TRAIN_CACHE", "MINE", "HF_HOME", "HF_TOKEN"
    assert [seen.get(name) for name in names] == ["/shared/our cache", "1", "/theirs", None]
    assert (seen.get("WANDB_MODE"), seen.get("WANDB_API_KEY")) == ("offline", None)
