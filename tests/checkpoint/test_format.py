import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moe_train
from moe_train import TrainingError, UserError
from moe_train.checkpoint import slices


@pytest.fixture
def checkpoint(finished_run):
    return shutil.copytree(finished_run.dir / "checkpoints/step-000006", Path("checkpoint"))


def edit_manifest(checkpoint, edit):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["sha256"]
    edit(manifest)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def test_json_and_safetensors_alone_rebuild_the_model(checkpoint):
    assert {path.suffix for path in checkpoint.rglob("*.*")} == {".json", ".safetensors"}
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"]) == (3, 6)
    by_hand = {
        key.removeprefix("model/"): torch.cat(
            [load_file(checkpoint / part["file"])[key] for part in entry["slices"]]
        ).view(entry["shape"])
        for key, entry in manifest["tensors"].items()
        if key.startswith("model/")
    }
    assert by_hand["model.layers.0.mlp.gate.previous_share"].std() > 0
    torch.testing.assert_close(
        dict(moe_train.load_model(checkpoint, merge=True).state_dict()), by_hand
    )


def test_only_the_newest_checkpoints_are_kept(quick):
    run = moe_train.train(None, *quick, "checkpoint={every: 1, keep: 2}")
    names = sorted(path.name for path in (run.dir / "checkpoints").iterdir())
    assert names == ["step-000004", "step-000005"]


def test_tied_embeddings_come_back_tied(quick):
    run = moe_train.train(None, *quick, "model.tie_embeddings=true")
    model = moe_train.load_model(run.dir)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert moe_train.evaluate(run.dir)["val/loss"] == run.metrics["val/loss"]


def test_one_flipped_bit_is_noticed(checkpoint):
    path = checkpoint / "model-00000.safetensors"
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="does not match its checksum"):
        moe_train.load_model(checkpoint)


EXPERTS = "model/model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=4), "format 4.*upgrade"),
        (lambda m: m["tensors"].pop(EXPERTS), "needs .*down_proj.* lacks it"),
        (lambda m: m["tensors"][EXPERTS]["slices"].clear(), "do not cover it"),
        (lambda m: m["tensors"][EXPERTS]["slices"][0].update(file="../x"), "outside"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(checkpoint, edit, message):
    edit_manifest(checkpoint, edit)
    with pytest.raises(UserError, match=message):
        moe_train.load_model(checkpoint)


def test_a_full_disk_costs_no_earlier_checkpoint(finished_run, monkeypatch):
    def fill_up(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(finished_run.dir, Path("run"))
    monkeypatch.setattr(slices, "save_file", fill_up)
    with pytest.raises(TrainingError, match=r"step-000007.*No space left"):
        moe_train.train(run / "config.yaml", "train.steps=7", "checkpoint.keep=1")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-000003",
        "step-000006",
    ]
    assert moe_train.evaluate(run)["val/loss"] == finished_run.metrics["val/loss"]
