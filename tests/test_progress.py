import gc
import io
import logging
import sys
import time

import pytest
from rich.console import Console

from moe_train import progress as module
from moe_train.progress import byte_progress, drawing_on, progress, tracked
from moe_train.startup import importing


def wait_until(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def hurried(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "moe_train")
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(module, "SECONDS_BETWEEN_LINES", 0.01)


@pytest.fixture
def terminal():
    screen = io.StringIO()
    with drawing_on(Console(file=screen, force_terminal=True, force_interactive=True, width=100)):
        yield screen


def test_quick_work_shows_nothing(caplog, terminal, monkeypatch):
    monkeypatch.setattr(module, "QUIET_SECONDS", 600)
    assert list(tracked("counting", "abc")) == ["a", "b", "c"]
    assert "counting" not in terminal.getvalue()
    caplog.set_level(logging.INFO, "moe_train")
    with drawing_on(Console(file=io.StringIO())), progress("counting"):
        time.sleep(0.05)
    assert not caplog.messages


def test_work_that_never_reports_is_still_logged_off_a_terminal(hurried, caplog):
    with progress("thinking"):
        wait_until(lambda: caplog.messages.count("thinking") > 1)
    lines = len(caplog.messages)
    time.sleep(0.05)
    assert len(caplog.messages) == lines


def test_a_line_says_how_much_is_done(hurried, caplog):
    with byte_progress("reading", 4000) as advance:
        advance(1500)
        wait_until(lambda: "reading: 1.5 kB of 4.0 kB" in caplog.messages)
    for number in tracked("counting", range(4)):
        wait_until(lambda share=25 * number: f"counting: {share}%" in caplog.messages)


def test_a_terminal_shows_work_within_work_and_a_pipe_keeps_its_output(
    hurried, terminal, caplog, capsys
):
    with progress("outer"), progress("inner", 4) as advance:
        advance(3)
        print("a result")
        wait_until(lambda: all(part in terminal.getvalue() for part in ("outer", "inner", "75%")))
    assert not caplog.messages
    assert capsys.readouterr().out == "a result\n"


def test_importing_leaves_the_streams_and_the_collector_as_they_were(terminal, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    stream = sys.stderr
    with pytest.raises(ImportError), importing():  # noqa: PT012
        assert sys.stderr is stream
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0
