import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

import moe_train
from tests.support.mlflow import assert_has_every_metric_once, only_run
from tests.support.ports import reserved_port
from tests.support.ranks import run_ranks


def test_a_run_reaches_the_database_that_the_printed_command_opens(quick, corpus_file, capsys):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@b.c", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "a"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    paths = [str(corpus_file)] * (10_000 // len(str(corpus_file)))
    sources = {"code (py)": paths, "code [py]": str(corpus_file)}
    result = moe_train.train(
        moe_train.load_config(None, *quick, f"data.train={sources}"),
        "log.mlflow=true",
        "run.dir=my runs [50%]?/first",
    )

    output = capsys.readouterr().out
    last_line = output.strip().splitlines()[-1].strip()
    assert output.index(f"[mlflow] {last_line}\n") < output.index("[step]")
    *command, uri = shlex.split(last_line)
    assert command[1:] == ["ui", "--backend-store-uri"]
    assert Path("my runs [50%]?/mlflow.db").stat().st_size
    client, run = only_run(uri)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert_has_every_metric_once(
        uri, result.dir, lambda name: re.sub(r"[][()]", "_", name) + "_" * ("[" in name)
    )
    params, key = run.data.params, "data.train.code _py_.path"
    assert (params["optim.lr"], params["model.moe.experts"]) == ("0.003", "4")
    assert yaml.safe_load(params[key] + params[f"{key}.part2"]) == paths
    assert run.data.tags["version.torch"] == torch.__version__
    assert run.data.tags["mlflow.source.git.commit"] == commit
    stored = client.download_artifacts(run.info.run_id, "config.yaml", ".")
    assert Path(stored).read_text() == (result.dir / "config.yaml").read_text()


def test_two_ranks_and_a_restart_make_one_run_at_the_users_address(quick, tmp_path, monkeypatch):
    uri = f"sqlite:///{tmp_path}/elsewhere.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    overrides = *quick, "log.mlflow=true", "run.dir=run"
    run_ranks(2, moe_train.train, None, *overrides)
    moe_train.train(None, *overrides, "train.steps=7")
    assert_has_every_metric_once(uri, "run")
    assert only_run(uri)[1].data.tags["resumed.train.steps"] == "7"
    assert not Path("mlflow.db").exists()


def test_a_server_that_is_down_costs_no_run_and_the_gap_is_filled_later(quick, monkeypatch, caplog):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{reserved_port()}")
        result = moe_train.train(None, *quick, "log.mlflow=true")
    assert result.step == 5
    assert f"train {result.dir / 'config.yaml'}" in caplog.text
    moe_train.train(result.dir / "config.yaml")
    assert_has_every_metric_once(f"sqlite:///{result.dir.parent}/mlflow.db", result.dir)
