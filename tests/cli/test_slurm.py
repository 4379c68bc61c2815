"""launch/slurm.sbatch with the real torchrun, and stand-ins for Slurm's own three commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ports import reserved_port
from tests.support.runs import REPOSITORY, series

STAND_INS = {
    "srun": 'echo $$ > step.pid; echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT $*" > started; shift;'
    '  SLURM_NODEID=0 exec "$@"',
    "scancel": 'kill "-${1#--signal=}" "$(cat step.pid)"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > asked; fi',
}


@pytest.mark.matrix
def test_the_time_limit_saves_and_requeues_and_the_next_start_resumes(quick, tmp_path):
    for name, script in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    Path("launch").symlink_to(REPOSITORY / "launch")
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1",
        "RANKS_PER_NODE": "2",
        "PORT": str(reserved_port()),
    }
    command = ["bash", "launch/slurm.sbatch", *quick, "checkpoint.every=0"]
    first = [*command, "train.steps=3000"]
    with subprocess.Popen(first, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert any("[step] 3/" in line for line in job.stdout)
        job.send_signal(signal.SIGUSR1)
        assert "saved after SIGTERM" in job.stdout.read()
    assert Path("asked").read_text() == "requeue 7\n"
    patience, *words = Path("started").read_text().split()
    assert patience == "240"
    assert "--shutdown-timeout" not in words  # torch 2.11 refuses it
    saved = max(series("runs/slurm-7", "train/loss"))
    second = [*command, f"train.steps={saved + 1}"]
    output = subprocess.check_output(second, env=environment, text=True)
    assert f"resuming after step {saved}" in output
