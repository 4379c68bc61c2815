"""Only checkpoints with a common ancestor are averaged."""

import shutil
from pathlib import Path

import pytest

import moe_train
from moe_train import UserError
from tests.checkpoint.test_format import edit_manifest


@pytest.fixture
def family(quick, tuning, tmp_path_factory):
    """Runs by name. `stranger` has the settings and the seed of `root`, but another rate."""
    folder = tmp_path_factory.mktemp("family")
    runs = {
        "root": (*quick, "train.steps=2", "checkpoint.every=1"),
        "stranger": (*quick, "train.steps=2", "optim.lr=0.05"),
        "fork": (f"run.fork_from={folder}/root/checkpoints/step-000001",),
        "child": (*tuning, f"run.init_from={folder}/root", "train.steps=1", "run.seed=7"),
        "grandchild": (*tuning, f"run.init_from={folder}/child", "train.steps=1", "run.seed=8"),
    }
    for name, overrides in runs.items():
        moe_train.train(None, *overrides, f"run.dir={folder / name}")
    return folder


def test_relatives_are_averaged_wherever_their_checkpoints_have_been_moved(family):
    for name in ("fork", "grandchild", "stranger"):
        shutil.copytree(max(family.glob(f"{name}/checkpoints/*")), name)
    mean = moe_train.average("fork", "grandchild", out="mean")
    assert moe_train.average(mean, family / "root", out="again").is_dir()
    for other in ("fork", mean):
        with pytest.raises(UserError, match="stranger have no common ancestor"):
            moe_train.average(other, "stranger", out="refused")
    assert not Path("refused").exists()


def test_checkpoints_that_recorded_no_lineage_are_related_by_their_settings(family):
    shutil.rmtree(family / "fork/checkpoints/step-000001")  # it has hard links to the root's
    for checkpoint in family.glob("*/checkpoints/*"):
        edit_manifest(checkpoint, lambda manifest: manifest["state"].pop("lineage"))
    moe_train.average(*family.glob("root/checkpoints/*"), out="one run")
    moe_train.average(family / "fork", family / "grandchild", out="cousins")
    with pytest.raises(UserError, match="no common ancestor"):
        moe_train.average(family / "fork", family / "stranger", out="refused")
    shutil.move(family / "root", "moved")
    moe_train.train(family / "fork", "train.steps=3")
    assert moe_train.average("moved", family / "fork", family / "child", out="later").is_dir()


def test_a_run_cannot_take_the_folder_of_the_average_that_it_starts_from(finished_run, tuning):
    mean = moe_train.average(*finished_run.dir.glob("checkpoints/*"), out="mean")
    before = sorted(mean.rglob("*"))
    with pytest.raises(UserError, match="is a checkpoint or an average"):
        moe_train.train(None, *tuning, "run.init_from=mean", "run.dir=mean")
    assert sorted(mean.rglob("*")) == before
