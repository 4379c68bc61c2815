"""Reads a run back from MLflow."""

from mlflow import MlflowClient

from tests.support.runs import lines_of


def only_run(uri):
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("moe-train").experiment_id])
    return client, run


def assert_has_every_metric_once(uri, folder, rename=lambda name: name):
    client, run = only_run(uri)
    expected = {}
    for line in lines_of(folder):
        for name in line.keys() - {"step"}:
            expected.setdefault(rename(name), []).append((line["step"], line[name]))
    histories = {
        name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics
    }
    assert {k: sorted((m.step, m.value) for m in v) for k, v in histories.items()} == expected
