"""Signals, kills, stalls and disagreements, on real ranks."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest

import moe_train
from moe_train.checkpoint import writer as writing
from moe_train.cli import main
from moe_train.training.callbacks.progress import Progress
from tests.support.ranks import collect, run_ranks, start_ranks
from tests.support.runs import repeatable_lines, series, status_of
from tests.support.text import write_corpus


def train_with_event(event, *arguments):
    """On the last rank, `event` happens after step 3. Returns the exit status."""
    rank, on_step = os.environ["RANK"], Progress.on_step
    with Path(f"stderr-{rank}").open("w") as log:
        os.dup2(log.fileno(), 2)

    def eventful(self, run, result):
        on_step(self, run, result)
        if run.step == 3 and int(rank) == int(os.environ["WORLD_SIZE"]) - 1:
            event()

    Progress.on_step = eventful
    try:
        return main(["train", *arguments, "run.dir=run"])
    except SystemExit as exit_:
        return exit_.code


def saved(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


class Raise:
    def __init__(self, number):
        self.number = number

    def __call__(self):
        signal.raise_signal(self.number)


def test_sigterm_to_one_rank_makes_all_save_the_same_step_and_exit(quick):
    arguments = *quick, "train.steps=999", "--deepspeed", "zero2"
    assert run_ranks(2, train_with_event, Raise(signal.SIGTERM), *arguments) == [143, 143]
    assert saved() == list(series("run", "train/loss"))[-1:] == [4]
    assert moe_train.evaluate("run")["step"] == 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGUSR1, 138)])
def test_a_run_stopped_by_a_signal_resumes_as_if_unbroken(quick, number, status):
    assert run_ranks(1, train_with_event, Raise(number), *quick) == [status]
    assert saved() == [4]
    run_ranks(1, moe_train.train, "run/config.yaml")
    [unbroken] = run_ranks(1, moe_train.train, None, *quick)
    assert repeatable_lines("run") == repeatable_lines(unbroken.dir)


def close_the_pipe():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)


def close_the_terminal():
    master, slave = os.openpty()
    os.dup2(slave, 1)
    os.close(master)
    signal.raise_signal(signal.SIGHUP)


def train_after_hangups_are(handler, *arguments):
    signal.signal(signal.SIGHUP, handler)
    return train_with_event(*arguments)


@pytest.mark.parametrize(
    ("event", "handler", "status", "step", "reason"),
    [
        (close_the_pipe, signal.SIG_DFL, 141, 5, "SIGPIPE"),
        (close_the_terminal, signal.SIG_DFL, 129, 4, "SIGHUP"),
        (close_the_terminal, signal.SIG_IGN, 0, 7, None),  # as under nohup
    ],
)
def test_a_run_whose_reader_leaves_is_saved(quick, event, handler, status, step, reason):
    arguments = handler, event, *quick, "train.steps=7"
    assert run_ranks(1, train_after_hangups_are, *arguments) == [status]
    assert (saved(), status_of("run")["reason"]) == ([step], reason)


def die_in_the_next_save():
    writing.publish_folder = lambda *_: signal.raise_signal(signal.SIGKILL)


def test_a_kill_during_a_save_costs_no_earlier_checkpoint(quick):
    arguments = *quick, "checkpoint={every: 2, keep: 1}"
    [(process, _)] = start_ranks(1, train_with_event, die_in_the_next_save, *arguments)
    process.join(60)
    assert (process.exitcode, saved()) == (-signal.SIGKILL, [2])
    assert list(series(moe_train.train("run/config.yaml").dir, "train/loss")) == [1, 2, 3, 4, 5]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000005"]


def stall():
    time.sleep(999)


def test_a_stalled_rank_ends_the_run_with_every_ranks_stack(quick):
    ranks = start_ranks(2, train_with_event, stall, *quick, "run.timeout=8")
    for process, _ in ranks:
        process.join(60)
        process.kill()
    assert [process.exitcode for process, _ in ranks] == [1, 1]
    waiting, stalled = (Path(f"stderr-{rank}").read_text() for rank in (0, 1))
    assert "rank 0 has made no progress for 8 s (run.timeout)" in waiting
    assert "in all_reduce" in waiting
    assert "in stall" in stalled


def test_a_dead_rank_ends_the_run_with_a_clear_error(quick):
    survivor, _ = start_ranks(2, train_with_event, Raise(signal.SIGKILL), *quick)
    assert collect([survivor]) == [1]
    log = Path("stderr-0").read_text()
    assert "in run_step" in log
    assert "moe-train: error: rank 0 cannot reach another rank" in log


def train_unless_second(*overrides):
    with patch("moe_train.engines.distributed.ranks.patience", lambda s: timedelta(seconds=s)):
        return None if os.environ["RANK"] == "1" else train_with_event(None, *overrides)


def test_a_rank_that_never_joins_is_an_error(quick):
    assert run_ranks(2, train_unless_second, *quick, "run.timeout=1") == [1, None]
    assert "rank 0 cannot reach another rank" in Path("stderr-0").read_text()
    assert not Path("run").exists()


def train_on_own_file(*overrides):
    moe_train.train(None, *overrides, f"data.train={os.environ['RANK']}.jsonl")


def test_ranks_with_different_data_are_refused(quick):
    write_corpus(Path("0.jsonl"), seed=0), write_corpus(Path("1.jsonl"), seed=1)
    with pytest.raises(AssertionError, match="ranks 0 and 1 differ in the tokens of the data"):
        run_ranks(2, train_on_own_file, *quick)
