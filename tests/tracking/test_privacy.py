"""None of a user's text leaves the run folder unless they ask."""

import re
from pathlib import Path

import pytest

import moe_train
from moe_train.cli import main
from tests.support.mlflow import only_run
from tests.support.text import documents, write_jsonl

SECRET = "Жщюф"  # letters that nothing else has


class Quoting(moe_train.Callback):
    def on_save(self, run, checkpoint):
        if run.config.optim.lr > 0.01:
            raise moe_train.UserError(f"cannot use the row {SECRET}")


@pytest.fixture
def private(quick):
    corpus = write_jsonl(Path("private.jsonl"), [f"{SECRET} " * 9 + t for t in documents(100)])
    watched = "log={mlflow: true, report: true}", "dynamics.enabled=true"
    return *quick, f"data.train={corpus}", *watched, f"train.callbacks=[{__name__}:Quoting]"


def files_with_the_secret(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    texts = {path: path.read_bytes() for path in files if path.suffix != ".png"}
    return {path.name for path, text in texts.items() if re.search(SECRET[:2].encode(), text)}


def test_mlflow_the_card_and_a_report_elsewhere_have_no_text_unless_asked(private):
    run = moe_train.train(None, *private, "run.dir=runs/run").dir
    assert "report.html" in files_with_the_secret(run)
    client, tracked = only_run(f"sqlite:///{Path.cwd()}/runs/mlflow.db")
    sent = Path(client.download_artifacts(tracked.info.run_id, "report.html", "fetched"))
    assert "Specialisation" in sent.read_text()
    run = run.rename("moved")
    assert not files_with_the_secret("runs")

    assert main(["report", str(run), "--out", "shared/plain.html"]) == 0
    assert main(["report", str(run), "--out", "shared/asked.html", "--with-text"]) == 0
    assert files_with_the_secret("shared") == {"asked.html"}
    assert "README.md" not in files_with_the_secret(moe_train.export(run, "out").dir)


@pytest.mark.matrix
def test_a_run_may_share_its_text(private):
    moe_train.train(None, *private, "log.share_text=true", "run.dir=runs/run")
    assert files_with_the_secret("runs/mlartifacts") == {"report.html"}


@pytest.mark.matrix
def test_an_error_that_quotes_the_data_stays_in_the_sweeps_folder(private, monkeypatch):
    Path("server").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/server/mlflow.db")
    done = moe_train.sweep(None, *private, "run.dir=sweep", vary={"optim.lr": [0.001, 0.1]})
    assert SECRET in done.report.read_text()
    assert len(list(Path("mlruns").rglob("report.html"))) == 3
    assert not files_with_the_secret("server") | files_with_the_secret("mlruns")
    trials = (row.runs[0] for row in done.ranking)
    assert SECRET not in moe_train.report(*trials).read_text()
