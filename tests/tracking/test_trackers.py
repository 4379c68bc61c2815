"""TensorBoard and W&B, with the real libraries. conftest.py keeps W&B offline."""

import json
import math
import os
import shlex
import shutil
import signal
from importlib import metadata
from pathlib import Path

import pytest
import yaml

import moe_train
from moe_train.cli import main
from moe_train.tracking.passwords import without_login, without_secrets
from moe_train.training.callbacks.alarms import Alarms, Fault
from tests.support.layouts import copy_until
from tests.support.ranks import run_ranks, start_ranks
from tests.support.runs import lines_of, series
from tests.support.trackers import (
    assert_tensorboard_has_every_metric_once,
    points_of,
    tensorboard_shows,
    wandb_runs,
)
from tests.support.waiting import wait_for

BOTH = "log.tensorboard=true", "log.wandb=true"


class Notifying(moe_train.Callback):
    def __init__(self, webhook, pin, every):
        pass


class Waiting(moe_train.Callback):
    """Holds step 5 until TensorBoard has step 4, so that the dashboard is known to be live."""

    def before_step(self, run):
        if run.step == 5:
            wait_for(lambda: tensorboard_step(run.dir) == 4)


class Failing(moe_train.Callback):
    def on_step(self, run, result):
        run.log({"own/ratio": math.nan})
        if run.step == 2:
            raise moe_train.UserError("no further")


def tensorboard_step(run):
    progress = Path(run, "tensorboard/progress.json")
    return json.loads(progress.read_bytes())["step"] if progress.exists() else None


def printed_command(output, tracker):
    [line] = [line for line in output.splitlines() if line.startswith(f"[{tracker}] ")]
    program, *arguments = shlex.split(line)[1:]
    return [Path(program).name, *arguments]


def test_both_get_every_metric_and_the_config_without_its_secrets(quick, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "overruled")
    arguments = "{webhook: 'https://chat.example/hunter2', pin: 987654321, every: 3}"
    callback = f"train.callbacks=[{{class: '{__name__}:Notifying', args: {arguments}}}]"
    own = "run.dir=my runs/first", "log.experiment=team/moe"
    run = moe_train.train(None, *quick, *BOTH, callback, *own).dir

    assert_tensorboard_has_every_metric_once(run)
    [sent] = wandb_runs(run)
    assert sent.points == points_of(lines_of(run))
    assert (sent.info.project, sent.info.display_name, sent.exit_code) == ("team_moe", "first", 0)
    for config in (sent.config, yaml.safe_load(tensorboard_shows(run)[1])):
        assert config["optim"]["lr"] == 0.003
        assert config["facts"]["ranks"] == "1"
        [masked] = config["train"]["callbacks"]
        assert masked["args"] == {"webhook": "***", "pin": "***", "every": 3}
    for path in filter(Path.is_file, [*run.glob("wandb/**/*"), *run.glob("tensorboard/*")]):
        assert b"hunter2" not in path.read_bytes()
        assert b"987654321" not in path.read_bytes()

    output = capsys.readouterr().out
    assert output.index("[tensorboard]") < output.index("[step]")
    logdir = str(run / "tensorboard")
    assert printed_command(output, "tensorboard") == ["tensorboard", "--logdir", logdir]
    assert printed_command(output, "wandb") == ["wandb", "sync", str(sent.folder)]
    assert [path.name for path in Path().iterdir()] == ["my runs"]


def test_neither_is_on_by_default(finished_run):
    assert not [*finished_run.dir.glob("tensorboard*"), *finished_run.dir.glob("wandb*")]


@pytest.mark.parametrize("command", [["train"], ["sweep", "--vary", "optim.lr=0.01,0.02"]])
@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named_before_any_work(quick, name, command, monkeypatch, capsys):
    installed = metadata.version

    def version(package):
        return installed("no-such-package" if package == name else package)

    monkeypatch.setattr(metadata, "version", version)
    assert main([command[0], *quick, f"log.{name}=true", *command[1:]]) == 2
    error = capsys.readouterr().err
    assert f"log.{name} needs the {name} extra" in error
    assert f"pip install '.[{name}]'" in error
    assert not Path("runs").exists()


def test_a_config_keeps_its_settings_and_loses_its_logins():
    config = {
        "data": {"tokenizer": "bpe", "chat_template_kwargs": {"system": "Be Acme.", "think": True}},
        "model": {"overrides": {"hidden_act": "gelu", "store": "s3://me:hunter2@host/a"}},
        "objective": {"args": {"max_tokens": 8, "judge": {"api_key": 123, "urls": ["a", "b"]}}},
    }
    assert without_secrets(config) == {
        "data": {"tokenizer": "bpe", "chat_template_kwargs": {"system": "***", "think": True}},
        "model": {"overrides": {"hidden_act": "gelu", "store": "s3://me:***@host/a"}},
        "objective": {"args": {"max_tokens": 8, "judge": {"api_key": "***", "urls": ["***"] * 2}}},
    }


@pytest.mark.parametrize(
    "url",
    [
        "https://host:5000/mlflow/",
        "https://me:hunter2@host:5000/mlflow",
        "https://me@corp:hunter2/a#b@host:5000/mlflow",
        "https://hunter2@host:5000/mlflow",
        "https://host:5000/mlflow?token=hunter2",
    ],
)
def test_a_link_has_no_login(url):
    assert without_login(url) == "https://host:5000/mlflow"


@pytest.mark.matrix
def test_two_ranks_and_a_resume_that_repeats_steps_make_one_run(quick):
    settings = *quick, *BOTH, "checkpoint.every=2", "run.dir=run"
    run_ranks(2, moe_train.train, None, *settings)
    assert len(wandb_runs("run")) == len(list(Path("run/tensorboard").glob("events.*"))) == 1
    assert_tensorboard_has_every_metric_once("run")

    run_ranks(2, moe_train.train, None, *settings, "train.steps=7")
    assert_tensorboard_has_every_metric_once("run")
    first, second = wandb_runs("run")
    assert first.info.run_id == second.info.run_id
    assert second.points == points_of(lines_of("run"))

    before = series("run", "train/loss")
    shutil.rmtree("run/checkpoints/step-000007")
    moe_train.train("run", "optim.lr=0.02", "train.steps=8")
    assert_tensorboard_has_every_metric_once("run")
    assert series("run", "train/loss")[6] == before[6]
    third = wandb_runs("run")[-1]
    assert third.info.run_id != first.info.run_id
    assert third.points == points_of(lines_of("run"))


@pytest.mark.matrix
def test_a_rollback_replaces_steps_in_tensorboard_and_begins_a_run_in_wandb(quick, monkeypatch):
    on_step = Alarms.on_step
    faults = [Fault(5, "a planted fault")]

    def with_a_fault(self, run, result):
        on_step(self, run, result)
        self.fault = None
        if run.step == 5 and faults:
            wait_for(lambda: list(run.dir.glob("wandb/offline-run-*/*.wandb")))
            self.fault = faults.pop()

    monkeypatch.setattr(Alarms, "on_step", with_a_fault)
    own = "train.steps=6", "checkpoint.every=2", "recovery={max_rollbacks: 1, lookback: 2}"
    run = moe_train.train(None, *quick, *BOTH, *own, f"train.callbacks=[{__name__}:Waiting]").dir
    assert series(run / "abandoned-1", "train/loss")[4] != series(run, "train/loss")[4]
    assert_tensorboard_has_every_metric_once(run)
    abandoned, standing = wandb_runs(run)
    assert standing.info.run_id == f"{abandoned.info.run_id}-1"
    assert standing.info.display_name == f"{run.name} (rollback 1)"
    assert (abandoned.exit_code, standing.exit_code) == (1, 0)
    assert standing.points == points_of(lines_of(run))


@pytest.mark.matrix
def test_a_failed_run_says_so_in_wandb_and_keeps_its_nan(quick):
    with pytest.raises(moe_train.UserError, match="no further"):
        moe_train.train(None, *quick, *BOTH, f"train.callbacks=[{__name__}:Failing]", "run.dir=run")
    [sent] = wandb_runs("run")
    assert sent.exit_code == 1
    for points in (sent.points, tensorboard_shows("run")[0]):
        assert [(step, math.isnan(x)) for step, x in points["own/ratio"]] == [(1, True), (2, True)]


@pytest.mark.matrix
def test_a_finished_run_is_sent_afterwards_unless_wandb_is_disabled(
    finished_run, monkeypatch, caplog
):
    run = copy_until(finished_run.dir, 6).parent
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        moe_train.train(run, *BOTH)
    assert_tensorboard_has_every_metric_once(run)
    assert not wandb_runs(run)
    moe_train.train(run, "log.wandb=true")
    assert wandb_runs(run)[0].points == points_of(lines_of(run))
    assert "whole run" not in caplog.text


@pytest.mark.matrix
def test_a_sweeps_trials_share_a_dashboard_and_a_group(quick, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "one-for-all")
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    caplog.set_level("INFO")
    done = moe_train.sweep(None, *quick, *BOTH, "run.dir=rates", vary={"optim.lr": [0.001, 0.01]})
    trials = [row.runs[0] for row in done.ranking]
    sent = [wandb_runs(trial)[0] for trial in trials]
    assert len({run.info.run_id for run in sent}) == 2
    assert {(run.info.project, run.info.run_group) for run in sent} == {("mine", "rates")}
    for trial, run in zip(trials, sent, strict=True):
        assert_tensorboard_has_every_metric_once(trial)
        assert run.points == points_of(lines_of(trial))
    assert f"tensorboard --logdir {Path('rates').absolute()}\n" in caplog.text


class Dying(moe_train.Callback):
    def before_step(self, run):
        if run.step == 4 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.matrix
def test_a_killed_run_is_still_sent_and_its_resume_adds_no_step_twice(quick):
    own = "checkpoint.every=2", "run.dir=run", f"train.callbacks=[{__name__}:Dying]"
    [(process, _)] = start_ranks(1, moe_train.train, None, *quick, *BOTH, *own)
    process.join()
    wait_for(lambda: "wandb sync" in Path("run/wandb.log").read_text())  # its closing words
    wait_for(lambda: tensorboard_step("run") == 3)
    [killed] = wandb_runs("run")
    assert (killed.exit_code, killed.points["train/loss"][-1][0]) == (255, 3)

    run_ranks(1, moe_train.train, "run")
    assert_tensorboard_has_every_metric_once("run")
    resumed = wandb_runs("run")[-1]
    assert (resumed.info.run_id, resumed.points) == (killed.info.run_id, points_of(lines_of("run")))
