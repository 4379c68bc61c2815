import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from moe_train_kernels import experts_grouped, experts_native, selection

CPU = torch.device("cpu")


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(selection, "_chosen", {})
    return lambda: selection.choose_backend(CPU, torch.float32, (4, 16, 8), 20, 2)


def test_a_cpu_gets_the_native_op_and_keeps_its_random_state(choose):
    state = torch.get_rng_state()
    assert choose() == "native"
    assert torch.equal(torch.get_rng_state(), state)


def test_a_back_end_with_a_wrong_gradient_is_left_out_with_a_warning(choose, monkeypatch, caplog):
    backward = experts_native.backward

    def without_one(*arguments):
        results = backward(*arguments)
        arguments[-1].down.zero_()
        return results

    monkeypatch.setattr(experts_native, "backward", without_one)
    assert choose() == "torch"
    assert "native expert kernel is left out" in caplog.text


def test_the_faster_of_two_correct_back_ends_wins(choose, monkeypatch):
    forward = experts_grouped.forward
    monkeypatch.setattr(selection, "_candidates", lambda *_: ["grouped", "native"])
    monkeypatch.setattr(experts_grouped, "forward", lambda *x: time.sleep(0.2) or forward(*x))
    assert choose() == "native"


def run_python(script, **environment):
    folder = str(Path(selection.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": folder, **environment}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_without_a_compiler_or_other_packages_the_pytorch_op_runs_and_says_so():
    script = """
import sys, torch
sys.modules.update(transformers=None, triton=None, moe_train=None)
from moe_train_kernels import swiglu_experts
one = torch.ones(1, 1)
print(swiglu_experts(one, (one - 1).long(), one, torch.ones(1, 2, 1), one[None]).item())
"""
    done = run_python(script, CXX="no-such-compiler")
    assert float(done.stdout) == pytest.approx(0.731059)  # silu(1)
    assert "no C++ compiler no-such-compiler" in done.stderr
