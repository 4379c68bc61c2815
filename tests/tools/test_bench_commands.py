import subprocess
from pathlib import Path

import pytest

import moe_train
from moe_train.cli import _COMMANDS, main
from moe_train.tools.bench import commands
from moe_train.tools.bench.command_cases import CASES


def test_every_command_has_a_case():
    timed = {case.command.split()[0] for case in CASES.values()}
    assert timed == _COMMANDS.keys() - {"bench"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["commands", "evaluate"], "has no evaluate; choose among pretrain, "),
        (["commands", "doctor", "real"], "doctor is timed only on the tiny model"),
        (["commands", "--rounds", "0"], "at least 1 round"),
        (["layer", "--model", "a/b"], "only bench commands takes a model"),
    ],
)
def test_a_mistaken_selection_is_refused(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_row_has_the_medians_and_their_ratios(monkeypatch, capsys):
    # After the warm-up, the import, the command and its peer take turns.
    times = iter([60, 2, 5, 9, 2, 4, 8, 7, 3, 6, *[2, 12, 18] * 3])
    monkeypatch.setattr(commands._Workbench, "_seconds", lambda *_: next(times))
    assert main(["bench", "commands", "generate", "real", "cli"]) == 0
    _, small, large = (line.split() for line in capsys.readouterr().out.splitlines())
    assert small == ["generate", "real", "64", "tokens", "4.0", "2.00", "8.0", "2.00x"]
    assert large == ["generate", "real", "640", "tokens", "12.0", "6.00", "18.0", "1.50x", "3.0x"]


def test_a_command_that_fails_is_not_timed(monkeypatch):
    failure = subprocess.CompletedProcess([], 2, "", "no such model")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failure)
    with pytest.raises(moe_train.TrainingError, match="failed:\nno such model"):
        list(moe_train.bench("commands", "plan", "real"))


@pytest.mark.matrix
@pytest.mark.parametrize("case", CASES)
def test_each_case_runs_with_its_function_and_its_peer(case):
    [timing] = moe_train.bench("commands", case, "tiny", "small", rounds=1)
    assert timing.cli
    assert timing.python
    assert (timing.peer is None) == (CASES[case].peer is None)
    assert not list(Path().iterdir())
