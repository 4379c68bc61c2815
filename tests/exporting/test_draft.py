"""A command that is killed while it writes a model can be run again."""

import os
import signal
from pathlib import Path

import pytest

import moe_train
from moe_train.exporting.draft import drafted, prepare_output


def kill_a_writer(out, moves):
    """It dies while it writes or, with `moves`, once it has moved that many files into place."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return
    rename, moved = Path.rename, []

    def move_or_die(path, target):
        if len(moved) == moves:
            os.kill(os.getpid(), signal.SIGKILL)
        moved.append(rename(path, target))

    Path.rename = move_or_die
    try:
        with drafted(Path(out).resolve()) as draft:
            (draft / "config.json").write_text("{}")
            (draft / "stale.safetensors").write_text("half")
            if moves is None:
                os.kill(os.getpid(), signal.SIGKILL)
    finally:
        os._exit(1)


@pytest.mark.parametrize("moves", [None, 1])
@pytest.mark.parametrize("exists", [False, True])
def test_the_retry_of_a_killed_export_clears_what_it_left(exists, moves, finished_run):
    if exists:
        Path("out").mkdir()
    kill_a_writer("out", moves)
    assert list(Path().rglob(".export-*"))
    moe_train.export(finished_run.dir, "out")
    assert Path("out/model.safetensors").exists()
    assert not [*Path().rglob(".export-*"), *Path().rglob("stale*")]


def test_a_live_draft_another_folders_and_the_users_files_are_left_alone():
    out = Path("out").resolve()
    kill_a_writer("other", None)
    with drafted(out) as draft:
        (draft / "config.json").write_text("{}")
        with pytest.raises(moe_train.UserError, match="another command is writing"):
            prepare_output(out)
    assert (out / "config.json").exists()
    assert len(list(Path().glob(".export-*"))) == 1

    kill_a_writer("mixed", 1)
    Path("mixed/notes").write_text("mine")
    with pytest.raises(moe_train.UserError, match="not an empty folder"):
        prepare_output(Path("mixed").resolve())
    assert os.listdir("mixed") == ["notes"]  # noqa: PTH208
