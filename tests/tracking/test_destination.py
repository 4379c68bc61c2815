"""MLflow's own ways to say where a run goes, against a real store."""

import json
import os
import shutil
import uuid
from pathlib import Path
from unittest.mock import patch

import mlflow
import pytest

import moe_train
from moe_train import UserError
from moe_train.config.run_folder import RunFolder
from moe_train.tracking.mlflow_destination import settle_destination
from moe_train.tracking.mlflow_mirror import MlflowMirror


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def client(store):
    with patch.dict(os.environ, MLFLOW_TRACKING_URI=store):
        yield mlflow.MlflowClient(store)


@pytest.fixture
def experiment(client, tmp_path):
    return client.get_experiment(client.create_experiment(tmp_path.name, str(tmp_path / "art")))


@pytest.fixture
def new_run(finished_run):
    def copy():
        folder = RunFolder(shutil.copytree(finished_run.dir, Path(name := uuid.uuid4().hex)))
        folder.record.write_text(json.dumps({"id": name, "facts": {}}))
        return folder

    return copy


def send(folder, experiment="moe-train", **variables):
    """As training does, but in this process."""
    with patch.dict(os.environ, variables):
        settle_destination(folder, experiment)
    (mirror := MlflowMirror(folder)).send()
    return mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"]).get_run(mirror.run_id)


@pytest.mark.parametrize(("variable", "field"), [("NAME", "name"), ("ID", "experiment_id")])
def test_a_variable_names_the_experiment_and_a_resume_needs_it_no_more(
    experiment, new_run, variable, field
):
    variables, folder = {f"MLFLOW_EXPERIMENT_{variable}": getattr(experiment, field)}, new_run()
    first = send(folder, **variables).info
    assert first.experiment_id == experiment.experiment_id
    assert send(folder).info.run_id == first.run_id
    assert send(folder, "my own", **variables).info.experiment_id != experiment.experiment_id


def test_a_named_run_takes_one_training_and_the_next_nests_under_it(client, experiment, new_run):
    given, folder = client.create_run(experiment.experiment_id).info.run_id, new_run()
    first = send(folder, MLFLOW_RUN_ID=given)
    assert first.info.run_id == send(folder).info.run_id == given
    assert "train/loss" in first.data.metrics
    second = send(new_run(), MLFLOW_RUN_ID=given)
    assert second.data.tags["mlflow.parentRunId"] == given
    assert second.info.experiment_id == experiment.experiment_id


def test_a_run_nests_under_the_callers_which_stays_active(client, experiment, new_run):
    with mlflow.start_run(experiment_id=experiment.experiment_id) as callers:
        own = send(new_run())
        assert mlflow.active_run() is callers
    assert own.data.tags["mlflow.parentRunId"] == callers.info.run_id
    assert own.info.experiment_id == experiment.experiment_id


def test_what_is_deleted_or_unknown_is_named_with_its_fix(client, experiment, new_run):
    folder, number = new_run(), experiment.experiment_id
    client.delete_run(deleted := client.create_run(number).info.run_id)
    with pytest.raises(UserError, match=f"mlflow runs restore --run-id {deleted}"):
        send(folder, MLFLOW_RUN_ID=deleted)
    with pytest.raises(UserError, match="no experiment with the id 999; correct MLFLOW_EXPERIMENT"):
        send(folder, MLFLOW_EXPERIMENT_ID="999")
    client.delete_experiment(number)
    with pytest.raises(UserError, match=f"mlflow experiments restore --experiment-id {number}"):
        send(folder, experiment.name)
    assert "train/loss" in send(folder, "another").data.metrics


@pytest.mark.matrix
def test_a_script_with_mlflows_default_store_gets_its_run_sweep_and_export_there(quick):
    with mlflow.start_run() as callers:
        run = moe_train.train(None, *quick, "log.mlflow=true")
        moe_train.export(run.dir, "out", mlflow=True)
        moe_train.sweep(None, *quick, "log.mlflow=true", vary={"optim.lr": "0.01"})
        client = mlflow.MlflowClient()
        assert client.get_run(callers.info.run_id).info.status == "RUNNING"

    def children(parent):
        query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
        return {r.info.run_name: r for r in client.search_runs([parent.info.experiment_id], query)}

    nested = children(callers)
    assert {name: own.info.status for name, own in nested.items()} == {
        "tiny": "FINISHED",
        "tiny-sweep": "FINISHED",
    }
    assert nested["tiny"].outputs.model_outputs
    assert list(children(nested["tiny-sweep"])) == ["optim.lr=0.01, seed 0"]
    assert not Path("runs/mlflow.db").exists()
