"""A real MLflow server, behind a gate that can refuse, stall or pass its traffic.

Also an artifact store that fails, and a feeding process that is killed.
"""

import os
import selectors
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import moe_train
from moe_train.tracking import feed
from moe_train.training.callbacks.progress import Progress
from tests.support.mlflow import assert_has_every_metric_once, only_run
from tests.support.ports import reserved_port
from tests.support.waiting import wait_for


@pytest.fixture
def server_port(tmp_path):
    port = reserved_port()
    store = "--backend-store-uri", f"sqlite:///{tmp_path}/server.db"
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        *store,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, env=environment, start_new_session=True)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listening)
        yield port
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class Gate(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.mode, self.met = port, "refuse", set()


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        gate = self.server
        with (
            suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", gate.port)) as server,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(self.request, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, self.request)
            while True:
                [(key, _), *_] = selector.select()
                data, mode = key.fileobj.recv(65536), gate.mode
                if data and (mode != "pass" or b'"train/loss"' in data):
                    gate.met.add(mode)
                wait_for(lambda: gate.mode != "stall")
                if not data or mode != "pass":
                    return
                key.data.sendall(data)


def test_training_goes_on_through_an_outage_and_a_stall_and_mlflow_catches_up(
    quick, server_port, monkeypatch, caplog, capsys
):
    gate, on_step = Gate(server_port), Progress.on_step
    threading.Thread(target=gate.serve_forever, daemon=True).start()
    # After these steps: wait until the client has met the gate as it is, then change it.
    changes = {
        2: ("refuse", "pass"),
        4: ("pass", "stall"),
        6: ("stall", "stall"),
        20: ("stall", "pass"),
    }

    def with_outages(self, run, result):
        on_step(self, run, result)
        if run.step in changes:
            met, then = changes[run.step]
            wait_for(lambda: met in gate.met)
            gate.mode = then
            if then == "pass":
                wait_for(lambda: "MLflow failed" in caplog.text)

    monkeypatch.setattr(Progress, "on_step", with_outages)
    monkeypatch.setattr(feed, "_SHORTEST_PAUSE", 0.1)
    uri = f"http://me:hunter2@127.0.0.1:{gate.server_address[1]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    try:
        run = moe_train.train(None, *quick, "train.steps=22", "log.mlflow=true")
    finally:
        gate.shutdown()
        gate.server_close()
    assert "does not have the whole run" not in caplog.text
    assert_has_every_metric_once(f"http://127.0.0.1:{server_port}", run.dir)
    printed = caplog.text + "".join(capsys.readouterr())
    assert "http://me:***@127.0.0.1" in printed
    info = only_run(f"http://127.0.0.1:{server_port}")[1].info
    page = f"{gate.server_address[1]}/#/experiments/{info.experiment_id}/runs/{info.run_id}"
    assert f"[mlflow] http://127.0.0.1:{page}\n" in printed
    assert "hunter2" not in printed
    assert not [f for f in run.dir.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]


def feeder():
    children = psutil.Process().children()
    with suppress(psutil.Error):
        return next((c for c in children if "tracking.feeder" in " ".join(c.cmdline())), None)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/store.db")
    return uri


def after_step_2(monkeypatch, act):
    on_step = Progress.on_step

    def and_then(self, run, result):
        on_step(self, run, result)
        if run.step == 2:
            act()

    monkeypatch.setattr(Progress, "on_step", and_then)


def test_a_killed_feeder_is_replaced_and_a_broken_artifact_store_costs_no_metric(
    quick, store, tmp_path, monkeypatch, caplog
):
    (tmp_path / "a file").touch()
    MlflowClient(store).create_experiment("moe-train", str(tmp_path / "a file" / "artifacts"))

    def kill_the_feeder():
        wait_for(feeder)
        feeder().kill()

    after_step_2(monkeypatch, kill_the_feeder)
    run = moe_train.train(None, *quick, "log.mlflow=true")
    assert only_run(store)[1].info.status == "FINISHED"
    assert_has_every_metric_once(store, run.dir)
    assert "artifact store failed" in caplog.text
    assert "does not have the whole run" in caplog.text


@pytest.mark.matrix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_a_feeder_at_work_leaves_no_run_running(quick, store, monkeypatch, number):
    client = MlflowClient(store)
    experiment = client.create_experiment("moe-train", str(Path("artifacts").absolute()))

    def signal_the_feeder():
        wait_for(lambda: any(run.data.metrics for run in client.search_runs([experiment])))
        feeder().send_signal(number)

    after_step_2(monkeypatch, signal_the_feeder)
    run = moe_train.train(None, *quick, "log.mlflow=true")
    assert only_run(store)[1].info.status == "FINISHED"
    assert_has_every_metric_once(store, run.dir)


def test_a_feeder_that_hangs_holds_up_the_end_of_a_run_only_so_long(
    quick, store, monkeypatch, caplog
):
    stopped = []

    def stop_the_feeder():
        wait_for(feeder)
        stopped.append(feeder())
        stopped[0].suspend()

    after_step_2(monkeypatch, stop_the_feeder)
    monkeypatch.setattr(feed, "FINAL_WAIT_SECONDS", 0.5)
    assert moe_train.train(None, *quick, "log.mlflow=true").step == 5
    assert "does not have the whole run: it took over 0.5 s" in caplog.text
    assert not stopped[0].is_running()
    assert feeder() is None


def test_a_run_that_is_refused_leaves_no_feeder_waiting(quick):
    with pytest.raises(moe_train.UserError, match="no file, folder or glob matches"):
        moe_train.train(None, *quick, "log.mlflow=true", "data.train=nothing.jsonl")
    assert feeder() is None
