"""The commands that a user runs first on a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest

from moe_train.tools.doctor import machine
from tests.support.cuda.ranks import on_gpu, require_cpu_build
from tests.support.real_gpus import environment_with_gpus, hide_gpus
from tests.support.runs import REPOSITORY


def findings_with_a_broken_loss_kernel():
    from moe_train_kernels import cross_entropy

    score = cross_entropy._score_in_triton
    cross_entropy._score_in_triton = lambda *arguments: 2 * score(*arguments)
    return {finding.subject: finding.fix for finding in (*machine.devices(), *machine.kernels())}


def test_the_doctor_checks_each_kernel_on_the_device():
    fixes = on_gpu(findings_with_a_broken_loss_kernel)
    assert "Triton" in fixes.pop("cross-entropy (triton)")
    assert not any(fixes.values())
    kernels = {"experts (triton)", "experts (grouped)", "norm (triton)", "attention (varlen)"}
    assert {"cuda:0", "decoding (triton)", *kernels} <= set(fixes)


def python_with_device(*arguments, start=""):
    """Run Python with the device in every process that it starts, and return its exit status."""
    require_cpu_build()
    Path("sitecustomize.py").write_text(f"import sys, tests.support.cuda.install\n{start}")
    paths = os.pathsep.join(map(str, (Path.cwd(), REPOSITORY, REPOSITORY / "kernels")))
    settings = {"PYTHONPATH": paths, "DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": "0"}
    return subprocess.run([sys.executable, *arguments], env=os.environ | settings).returncode


def check_gpu(*arguments, start=""):
    """Return its status and its table's rows."""
    script = REPOSITORY / "benchmarks/check_gpu.py"
    status = python_with_device(script, *arguments, "--out", "table.md", start=start)
    lines = Path("table.md").read_text().splitlines()[4:]
    return status, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.matrix
def test_a_part_of_check_gpu_that_lacks_a_package_is_skipped_and_the_next_still_runs():
    absent = "sys.modules.update(pydantic=None, pytest=None)"
    status, rows = check_gpu("small", "kernels", start=absent)
    assert status == 0
    assert [row[2] for row in rows] == ["skipped: needs pydantic", "skipped: needs pytest"]


@pytest.mark.matrix
@pytest.mark.timeout(900)
def test_check_gpu_times_both_presets_beside_transformers(corpus_file):
    sizes = "model={hidden_size: 32, layers: 2, heads: 2, moe: {experts: 8, expert_size: 16}}"
    data = f"data={{train: {corpus_file}, vocab_size: 300, seq_len: 16}}"
    batch = "train={batch_size: 2, micro_batch_size: 2, expert_kernel: grouped}"
    small_products = "import moe_train_kernels.machine as m; m.peak_flops = lambda *_: 1e9"
    status, rows = check_gpu("small", "base", sizes, data, batch, start=small_products)
    assert status == 0
    assert [row[:2] for row in rows] == [
        [preset, name] for preset in ("small", "base") for name in ("moe-train", "transformers")
    ]
    assert all(map(all, rows))


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize("replays", [True, False])
def test_check_gpu_passes_decoding_only_if_graphs_are_replayed(replays):
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 1}
    shrinking = (
        f"sys.path.append({str(REPOSITORY / 'benchmarks')!r})",
        "import sampling_gpu as s",
        f"s.GRANITE |= {sizes}",
        f"s.SEQUENCES, s.PROMPT_TOKENS, s.NEW_TOKENS = [2], 2, {20 if replays else 4}",
    )
    status, rows = check_gpu("sampling", "--layers", "1", start="\n".join(shrinking))
    ways = "graphs", "eager", "transformers"
    assert [row[1] for row in rows] == [f"2 at once: {way}" for way in ways]
    assert (rows[0][2] == "FAILED: no graph was replayed") != replays
    assert status == (0 if replays else 1)


def run_kernel_tests():
    options = (
        "-q",
        "-c",
        "/dev/null",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        "--junitxml=out.xml",
    )
    pytest.main([*options, str(REPOSITORY / "tests/kernels/test_on_gpu.py")])
    return ElementTree.parse("out.xml").find("testsuite").attrib


def test_the_kernel_tests_that_need_a_gpu_pass_on_this_one():
    counts = on_gpu(run_kernel_tests)
    found = [int(counts[key]) for key in ("tests", "failures", "errors", "skipped")]
    assert found == [16, 0, 0, 0]


@pytest.mark.matrix
@pytest.mark.parametrize(("others", "skipped"), [((), "0"), (("tests/test_real_gpu.py",), "3")])
def test_the_suite_shows_the_gpu_only_to_the_kernels_tests(others, skipped):
    """Beside others, the norm's two tests skip, and so does the test that would start them anew."""
    tests = (REPOSITORY / path for path in ("tests/kernels/test_on_gpu.py", *others))
    options = "-k", "with_rotary or machines_gpu", "-p", "no:cacheprovider", "--junitxml=out.xml"
    assert python_with_device("-m", "pytest", *tests, *options) == 0
    counts = ElementTree.parse("out.xml").find("testsuite").attrib
    assert (counts["tests"], counts["skipped"]) == (str(2 + len(others)), skipped)


@pytest.mark.parametrize("visible", [None, "2,3"])
def test_a_child_gets_back_the_gpus_that_the_suite_hid(visible):
    shell = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    with patch.dict(os.environ, shell, clear=True):
        hide_gpus()
        hide_gpus()  # as in a worker of xdist
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        assert environment_with_gpus() == shell
