"""`export --push`, through the real huggingface_hub, to a stand-in for the hub on loopback."""

import json
import os
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import moe_train
from moe_train.cli import main
from moe_train.exporting import folder
from tests.support.families import saved
from tests.support.hub import READER, WRITER, Hub, Repository
from tests.support.ports import reserved_port

FILES = "/{repo_id}/resolve/{revision}/{filename}"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # The library has read its variables at its import.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + FILES)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        assert huggingface_hub.HfApi().endpoint == server.url
        yield server
        server.shutdown()


def files_of(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


def test_a_new_repository_is_private_and_has_the_export_and_no_local_name(
    finished_run, corpus_file, hub, capsys
):
    assert main(["export", str(finished_run.dir), "out", "--push", "tales"]) == 0
    assert hub.repositories == {"ada/tales": Repository(private=True, files=files_of("out"))}
    assert f"{hub.url}/ada/tales, which is private" in capsys.readouterr().out
    files = hub.repositories["ada/tales"].files
    assert files["README.md"].count(b".from_pretrained('ada/tales')") == 2
    for local in (str(finished_run.dir.parents[1]), corpus_file.name, WRITER):
        assert not [name for name, content in files.items() if local.encode() in content]


def test_public_has_to_be_asked_for_and_earlier_shards_are_replaced(finished_run, hub):
    run = finished_run.dir
    exported = moe_train.export(run, "shards", push="ada/tales", public=True, shard_gb=2e-5)
    repository = hub.repositories["ada/tales"]
    assert (exported.hub_url, repository.private) == (f"{hub.url}/ada/tales", False)
    assert "model.safetensors.index.json" in repository.files
    repository.files["LICENSE"] = b"mine"
    moe_train.export(run, "whole", push="ada/tales", public=True)
    assert repository.files == files_of("whole") | {"LICENSE": b"mine"}


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        ("", "--push ada/new", "--push needs a token that may write; run `hf auth login`"),
        ("hf_expired", "--push ada/new", "Invalid credentials"),
        (READER, "--push ada/new", "This token may only read"),
        (READER, "--push ada/model", "This token may only read"),
        (WRITER, "--push others/new", "You have no rights in this namespace"),
        (WRITER, "--push a/b/c", "--push takes OWNER/NAME"),
        (WRITER, "--push open", "ada/open is public; add --public"),
        (WRITER, "--push ada/model --public", "ada/model is private"),
        (WRITER, "--push ada/adapter", "ada/adapter holds an adapter"),
        (WRITER, "--push ada/model --format adapter", "ada/model holds a whole model"),
        (WRITER, "--public", "--public goes with --push"),
    ],
)
def test_what_would_stop_a_push_is_found_before_the_export(
    finished_run, hub, monkeypatch, capsys, token, options, message
):
    def repositories():
        return {
            "ada/open": Repository(private=False),
            "ada/model": Repository(private=True, files={"config.json": b"{}"}),
            "ada/adapter": Repository(private=True, files={"adapter_config.json": b"{}"}),
        }

    hub.repositories = repositories()
    monkeypatch.setenv("HF_TOKEN", token)
    assert main(["export", str(finished_run.dir), "out", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
    assert hub.repositories == repositories()


def test_a_hub_that_does_not_answer_is_found_before_the_export(finished_run, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{reserved_port()}")
    with pytest.raises(moe_train.UserError, match=r"cannot push to ada/tales: .*refused"):
        moe_train.export(finished_run.dir, "out", push="ada/tales")
    assert not Path("out").exists()


def test_a_mistyped_model_makes_no_repository(hub):
    assert main(["export", "./absent", "out", "--push", "tales"]) == 2
    assert not hub.repositories


def test_a_failed_upload_keeps_the_export_and_the_printed_command_finishes_it(
    finished_run, hub, capsys, tmp_path
):
    hub.is_full = True
    assert main(["export", str(finished_run.dir), "my out", "--push", "tales"]) == 1
    error = capsys.readouterr().err
    assert "is written, but its upload failed: Storage limit reached" in error
    assert hub.repositories == {"ada/tales": Repository(private=True)}

    hub.is_full = False
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }
    command = shlex.split(error.rpartition("run: ")[2])
    subprocess.run(command, env=os.environ | variables, check=True, timeout=100)
    assert hub.repositories == {"ada/tales": Repository(private=True, files=files_of("my out"))}
    assert "model.safetensors" in files_of("my out")


def test_a_repository_that_was_opened_during_the_export_gets_nothing(
    finished_run, hub, monkeypatch
):
    write_weights = folder.write_weights

    def meanwhile(*arguments):
        hub.repositories["ada/tales"].private = False
        write_weights(*arguments)

    monkeypatch.setattr(folder, "write_weights", meanwhile)
    with pytest.raises(moe_train.UserError, match="not pushed, since by now ada/tales is public"):
        moe_train.export(finished_run.dir, "out", push="tales")
    assert not hub.repositories["ada/tales"].files
    assert Path("out/model.safetensors").exists()


def test_a_fine_tune_of_a_local_model_is_pushed_merged_and_not_as_an_adapter(tuning, hub):
    base = saved("llama")
    own = f"model.pretrained={base}", "train.lora.rank=2", "train.steps=1"
    run = moe_train.train(None, *tuning, *own).dir
    moe_train.export(run, "merged", push="merged")
    files = hub.repositories["ada/merged"].files
    assert files == files_of("merged")
    assert not [name for name, content in files.items() if bytes(base.parent) in content]

    with pytest.raises(moe_train.UserError, match=r"adapter_config\.json has base_model_name"):
        moe_train.export(run, "adapter", format="adapter", push="adapter")
    assert not hub.repositories["ada/adapter"].files
    assert Path("adapter/adapter_model.safetensors").exists()


def test_an_adapter_of_a_hub_model_is_pushed(tuning, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "a" * 40
    shutil.copytree(saved("llama"), tmp_path / "models--owner--name/snapshots" / commit)
    own = "model.pretrained=owner/name", f"model.revision={commit}", "train.lora.rank=2"
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        run = moe_train.train(None, *tuning, *own, "train.steps=1").dir
    moe_train.export(run, "out", format="adapter", push="ada/adapter")
    files = hub.repositories["ada/adapter"].files
    assert files == files_of("out")
    assert b"PeftModel.from_pretrained(base, 'ada/adapter')" in files["README.md"]
    assert not [name for name, content in files.items() if bytes(tmp_path) in content]


def test_a_path_that_a_published_model_came_with_stops_no_push(hub):
    base = Path(shutil.copytree(saved("llama"), "base"))
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(settings | {"made_in": "/their/cluster/run"}))
    moe_train.export(base, "out", push="tales")
    assert b"/their/cluster/run" in hub.repositories["ada/tales"].files["config.json"]
