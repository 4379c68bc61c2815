import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import moe_train
from moe_train import UserError
from moe_train.training.callbacks.progress import Progress
from tests.support.families import saved
from tests.support.runs import repeatable_lines, series
from tests.support.text import write_corpus


def crash(monkeypatch, step, *overrides):
    """Train until the given step has been logged, and fail there."""
    on_step = Progress.on_step

    def failing(self, run, result):
        on_step(self, run, result)
        if run.step == step:
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "on_step", failing)
        with pytest.raises(MemoryError):
            moe_train.train(None, *overrides)


@pytest.fixture
def copied(finished_run):
    return shutil.copytree(finished_run.dir, Path("copy").absolute())


def test_a_resume_in_the_second_epoch_with_dropout_matches_the_unbroken_run(quick, monkeypatch):
    overrides = (
        *quick,
        f"data.train={write_corpus(Path('small.jsonl'), 12)}",
        "train.epochs=3",
        "model.dropout=0.3",
        "balance={bias_rate: 0.01, scope: global}",
        "checkpoint.every=3",
        "eval.every=2",
    )
    unbroken = moe_train.train(None, *overrides)
    saved = 3 * (unbroken.step // 6)
    assert unbroken.step / 3 < saved < 2 * unbroken.step / 3
    crash(monkeypatch, saved + 2, *overrides)
    resumed = moe_train.train(None, *overrides)
    assert (unbroken.dir.name, resumed.dir.name) == ("tiny", "tiny-2")
    assert repeatable_lines(resumed.dir) == repeatable_lines(unbroken.dir)


def test_a_copied_run_continues_where_it_is_with_more_steps(copied, finished_run):
    result = moe_train.train(copied, "train.steps=8")
    assert (result.dir, list(series(copied, "train/loss"))) == (copied, [1, 2, 3, 4, 5, 6, 7, 8])
    assert len(series(finished_run.dir, "train/loss")) == 6


def test_a_finished_run_is_left_as_it_is(copied, finished_run):
    config = (copied / "config.yaml").read_text()
    assert moe_train.train(copied / "config.yaml", "optim.lr=0.5").metrics == finished_run.metrics
    assert (copied / "config.yaml").read_text() == config
    assert repeatable_lines(copied) == repeatable_lines(finished_run.dir)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.layers=3", r"model.layers \(2 -> 3\)"),
        ("train.batch_size=8", r"train.batch_size \(4 -> 8\)"),
        ("data.vocab_size=301", r"data.vocab_size \(300 -> 301\)"),
        (
            "data.train={b: other.jsonl, data: null}",
            r"differ: data.train \(\['data: \S+ -> \['b: \S+\. Rest",
        ),
        ("run.init_from=copy", r"run.init_from \(None -> "),
        ("train.steps=4", "already past the budget"),
        ("run.resume=never", "holds a run"),
    ],
)
def test_a_changed_model_or_data_is_refused_and_nothing_is_lost(copied, change, message):
    write_corpus(Path("other.jsonl"), seed=1)
    before = {path: path.read_bytes() for path in copied.rglob("[!.]*.*")}
    with pytest.raises(UserError, match=message):
        moe_train.train(copied / "config.yaml", change)
    assert {path: path.read_bytes() for path in copied.rglob("[!.]*.*")} == before


def test_moved_data_resumes_and_edited_data_does_not(copied, corpus_file):
    shutil.copy(corpus_file, "moved.jsonl")
    assert (
        moe_train.train(copied / "config.yaml", "data.train=moved.jsonl", "train.steps=7").step == 7
    )
    write_corpus(Path("moved.jsonl"), seed=1)
    with pytest.raises(UserError, match=r"the text in data\.train"):
        moe_train.train(copied / "config.yaml", "train.steps=8")


@pytest.mark.parametrize("file", ["optimizer-00000.safetensors", "manifest.json"])
def test_a_truncated_checkpoint_is_named_and_passed_over(copied, finished_run, file, caplog):
    os.truncate(copied / "checkpoints/step-000006" / file, 100)
    moe_train.train(copied / "config.yaml")
    assert "step-000006 is damaged" in caplog.text
    assert repeatable_lines(copied) == repeatable_lines(finished_run.dir)
    assert (copied / "checkpoints/damaged-step-000006").is_dir()


def run_id(folder):
    return json.loads((folder / "run.json").read_text())["id"]


def test_a_copy_is_a_new_run_but_a_moved_folder_is_the_same_one(copied, finished_run):
    moe_train.train(copied / "config.yaml", "train.steps=7")
    own = run_id(copied)
    moved = moe_train.train(copied.rename("moved") / "config.yaml", "train.steps=8").dir
    assert run_id(moved) == own != run_id(finished_run.dir)


@pytest.mark.parametrize(("step", "change"), [(1, "model.layers=1"), (4, "optim.lr=0.1")])
def test_steps_redone_with_other_settings_keep_their_old_metrics(quick, monkeypatch, step, change):
    overrides, run = (*quick, "checkpoint.every=2", "run.dir=run"), Path("run")
    crash(monkeypatch, step, *overrides)
    old_id, old_metrics = run_id(run), (run / "metrics.jsonl").read_text()
    moe_train.train(None, *overrides, change)
    assert (run / "abandoned-1/metrics.jsonl").read_text() == old_metrics
    assert run_id(run) != old_id


def test_pruning_a_linked_checkpoint_leaves_its_target(copied):
    link = copied / "checkpoints/step-000003"
    link.symlink_to(link.rename("archive").absolute())
    moe_train.train(copied / "config.yaml", "train.steps=7", "checkpoint.keep=1")
    assert not link.is_symlink()
    assert Path("archive/manifest.json").exists()


def test_a_folder_in_use_is_refused(copied):
    with FileLock(copied / ".lock"), pytest.raises(UserError, match="in use by another run"):
        moe_train.train(copied / "config.yaml")


def test_someone_elses_config_yaml_is_not_overwritten(quick):
    Path("config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        moe_train.train(None, *quick, "run.dir=.")
    assert Path("config.yaml").read_text() == "mine"


def test_a_second_start_of_a_running_fine_tune_never_begins_from_its_weights(tuning, monkeypatch):
    own = f"model.pretrained={saved('mixtral')}", *tuning, "train.steps=4", "checkpoint.every=2"
    crash(monkeypatch, 3, *own)
    [first] = Path("runs").iterdir()
    with FileLock(first / ".lock"):
        second = moe_train.train(None, *own).dir
    assert second != first.absolute()
    assert series(second, "train/loss")[1] == series(first, "train/loss")[1]
    assert moe_train.train(None, *own).dir == first.absolute()


def test_a_run_that_died_after_its_last_save_is_concluded_and_not_begun_again(tuning):
    own = f"model.pretrained={saved('mixtral')}", *tuning, "train.steps=2"
    status = moe_train.train(None, *own).dir / "status.json"
    status.write_text(json.dumps(json.loads(status.read_text()) | {"outcome": None}))
    assert moe_train.train(None, *own).dir == status.parent
    assert json.loads(status.read_text())["outcome"] == "finished"


def test_routing_drift_is_not_measured_across_a_change_of_validation_text(tuning):
    own = f"model.pretrained={saved('mixtral')}", *tuning, "run.dir=run"
    for steps in (1, 2):
        text = write_corpus(Path(f"{steps}.jsonl"), 9, seed=steps)
        moe_train.train(None, *own, f"train.steps={steps}", f"data.val={text}")
    assert len(series(Path("run"), "val/routing_drift")) == len(series(Path("run"), "val/loss")) - 1
