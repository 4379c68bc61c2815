import math
from pathlib import Path

import pytest

from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog, read_metrics
from moe_train.tracking.passwords import without_password


@pytest.mark.parametrize("tail", [b"", b'{"step": 4, "a"', b"\0\0\0\n"])
def test_reopening_the_log_drops_later_steps_and_torn_lines(tail):
    path = Path("metrics.jsonl")
    log = MetricsLog(path, 0)
    for step, value in [(1, 1.5), (2, math.nan), (2, 7), (3, 1)]:
        log.write(step, {"a": value})
    path.write_bytes(path.read_bytes() + tail)
    MetricsLog(path, 2).write(3, {"a": 2})
    lines = [(line["step"], line["a"]) for line, _ in read_metrics(path)]
    assert lines == [(1, 1.5), (2, None), (2, 7), (3, 2)]


def test_text_from_data_stays_text_on_the_console(capsys):
    Console().text("Sample", "[bold]x[/] :smile: \x1b]0;title\x07")
    assert "[bold]x[/] :smile: \\x1b]0;title\\x07" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar_in_place_of_step_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    console = Console()
    with console.training(0, 10):
        console.advance(3)
        console.step(3, {"train/loss": 1.25})
    out = capsys.readouterr().out
    assert all(part in out for part in ("━", "3/10", "loss 1.2500"))
    assert "[step]" not in out


def test_a_password_in_a_tracking_address_is_hidden():
    assert without_password("at postgresql://me:p@ss@db/x") == "at postgresql://me:***@db/x"
