import os
import subprocess
import sys
from pathlib import Path

from tests.support.matrix_slice import SLICES, is_in_slice
from tests.support.runs import REPOSITORY

TESTS = """
import pytest

@pytest.mark.parametrize("number", range(50))
def test_some(number): ...

@pytest.mark.every_slice
def test_always(): ...
"""


def test_each_test_is_in_exactly_one_slice():
    for test in (f"test_a.py::test_some[{number}]" for number in range(50)):
        assert sum(is_in_slice(test, str(number)) for number in range(SLICES)) == 1


def test_a_commit_gets_its_slice_and_the_tests_that_are_in_all():
    Path("test_a.py").write_text(TESTS)
    options = "-p", "tests.support.matrix_slice", "--slice=ffff", "--collect-only", "-q"
    environment = os.environ | {
        "PYTHONPATH": str(REPOSITORY),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    listed = subprocess.run(
        [sys.executable, "-m", "pytest", *options], env=environment, capture_output=True, text=True
    ).stdout
    assert "test_always" in listed
    assert 3 <= listed.count("test_some[") <= 20
