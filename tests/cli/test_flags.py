"""Every flag that a user gives takes effect, or is refused."""

import shlex
import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train.cli import main


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("generate run --prompt a --prompt b", "given twice, as a and b"),
        ("train --deepspeed zero2 --deepspeed zero3", "given twice"),
        ("inspect run --data a --against ''", "--against: its value is empty"),
        ("generate run --temperature 0 --top-p 0.5", "--top-p cannot apply"),
        ("generate run --samples 2", "--samples goes with --prompts"),
        ("generate run --prompts a", "needs --out"),
        ("generate run --prompts a --out b --best c", "--best needs a --reward"),
        (
            "generate run --prompts a --out b --samples 2 --temperature 0",
            "all samples are the same",
        ),
        ("chat run data.rename.a=prompt", "has no effect here"),
        ("export run out --format onnx --shard-gb 1", "drop --shard-gb"),
        ("prune run out --data a --seed 3", "only the method random takes a seed"),
        ("bench step --shapes fine", "shapes are for layer and paths"),
        ("bench step train.steps=3", "sets train.steps itself"),
        ("data --rows -1", "must be 0 or more"),
        ("plan --ranks 12 --ranks-per-node 8", "does not fill nodes"),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused(command, cause, capsys):
    try:
        status = main(shlex.split(command))
    except SystemExit as stop:  # argparse's
        status = stop.code
    assert status == 2
    assert cause in capsys.readouterr().err


def test_runs_lists_a_run_inside_another_and_a_linked_one_once(finished_run):
    for folder in ("runs/parent", "runs/parent/forks/a", "elsewhere"):
        shutil.copytree(finished_run.dir, folder)
    Path("runs/linked").symlink_to(Path("elsewhere").resolve())
    Path("runs/latest").symlink_to("parent")
    Path("runs/parent/up").symlink_to("..")
    listed = sorted(str(run.dir) for run in moe_train.runs())
    assert listed == ["runs/linked", "runs/parent", "runs/parent/forks/a"]
