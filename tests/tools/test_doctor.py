import os
import subprocess
import sys
from importlib import metadata

import pytest

import moe_train
from moe_train.tools.doctor import checkup, network
from tests.support.ports import reserved_port
from tests.support.ranks import run_ranks


def doctor(*arguments, **environment):
    command = [sys.executable, "-m", "moe_train", "doctor", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.matrix
def test_a_sound_machine_has_no_problem():
    done = doctor()
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("passes its self-check", "2 on gloo", "GB/s", "a local database answers"):
        assert words in done.stdout


def test_each_problem_comes_with_its_fix_and_no_password_is_shown():
    uri = f"http://me:hunter2@127.0.0.1:{reserved_port()}"
    done = doctor("--ranks", "1", CXX="no-such-compiler", MLFLOW_TRACKING_URI=uri)
    assert (done.returncode, done.stderr) == (1, "moe-train: error: found 2 problem(s)\n")
    assert f"torch {metadata.version('torch')}" in " ".join(done.stdout.split())
    compiler, tracking = (line for line in done.stdout.splitlines() if "PROBLEM" in line)
    assert "install g++" in compiler
    assert "MLFLOW_TRACKING_URI" in tracking
    assert "hunter2" not in done.stdout


def test_a_version_that_is_not_supported_is_named_before_anything_is_imported(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "4.57.0" if n == "transformers" else real(n))
    [problem] = (finding for finding in checkup._versions() if finding.fix)
    assert (problem.subject, problem.detail) == ("transformers", "4.57.0")
    assert problem.fix.startswith("pip install 'transformers<6,>=5")


def test_under_a_launcher_it_measures_that_launchers_ranks():
    for finding in run_ranks(3, network.bandwidth, None):
        assert (finding.subject, finding.fix) == ("3 on gloo", None)


def test_ranks_that_cannot_talk_are_a_problem(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    finding = network.bandwidth(2)
    assert "no-such-interface" in finding.detail
    assert "GLOO_SOCKET_IFNAME" in finding.fix
    with pytest.raises(moe_train.UserError, match="ranks must be at least 1"):
        moe_train.doctor(0)
