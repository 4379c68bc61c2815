"""Whole runs on a layout given by name, as `verify` spells them."""

import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

import moe_train
from moe_train.config.named_layouts import parse_layout
from moe_train.data import sampler
from moe_train.data.packing import pack
from tests.support.models import assert_close
from tests.support.ranks import run_ranks
from tests.support.runs import repeatable_lines


def train_on(layout, ranks, source, *overrides):
    """Returns the run folder. Rows have unequal lengths and numbers of labels."""
    if layout == "single":
        return train_here(layout, source, *overrides)
    folders = run_ranks(ranks, train_here, layout, source, *overrides)
    assert len(set(folders)) == 1
    return folders[0]


def train_here(layout, source, *overrides):
    name, experts, parts = parse_layout(layout)
    with patch.object(sampler, "pack", _ragged_pack):
        return moe_train.train(
            source,
            *overrides,
            f"train={{expert_parallel: {experts}, sequence_parallel: {parts}}}",
            deepspeed=name if name.startswith("zero") else None,
            fsdp=name == "fsdp",
        ).dir


def _ragged_pack(rows, seq_len):
    batch = pack(rows, seq_len)
    for index, (_, number) in enumerate(rows):
        batch.valid[index, seq_len - number * 7 % (seq_len // 2) :] = False
    scored = batch.valid & ((batch.input_ids + batch.position_ids) % 3 > 0)
    return batch._replace(targets=batch.targets.where(scored, -100))


def copy_until(folder, step):
    """A copy of a run, as if it had died after saving this step. Returns its config file."""
    copy = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=Path.cwd()), "run"))
    for path in copy.glob("checkpoints/step-*"):
        if int(path.name[5:]) > step:
            shutil.rmtree(path)
    return copy / "config.yaml"


def sampled(cases, sample):
    """`make test` runs the sample, and `make test-matrix` all the cases."""
    assert set(sample) <= set(cases)
    return [
        pytest.param(*case, marks=[] if case in sample else [pytest.mark.matrix]) for case in cases
    ]


def assert_same_run(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(repeatable_lines(actual), repeatable_lines(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    weights = (
        moe_train.load_model(folder, merge=True).state_dict() for folder in (actual, expected)
    )
    assert_close(*weights, tolerance)
