"""What a run does not hold of its pretrained model's files goes back into its exports."""

import json
import math
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.loading import transformers_source as pretrained
from moe_train.training.callbacks.callback import Callback
from tests.families.tiny import saved
from tests.support.runs import status_of


@pytest.fixture
def tensors():
    """Of a wrapper in `base`, which has bf16 with fp32 norms, as hubs do."""
    shutil.copytree(saved("qwen3_vl_moe"), "base")
    stored = load_file("base/model.safetensors")
    stored = {k: x if "norm" in k else x.bfloat16() for k, x in stored.items()}
    stored["mtp.fc.weight"] = torch.tensor([[1.5, -0.0, math.nan]]).half()
    save_file(stored, "base/model.safetensors", {"format": "pt"})
    Path("base/video_preprocessor_config.json").write_text('{"fps": 2}')
    return stored


def bits(tensor):
    return tensor.dtype, tensor.flatten().view(torch.uint8).tolist()


def test_all_that_is_not_trained_comes_back_bit_for_bit_from_a_lone_checkpoint(tensors, tuning):
    lora = "train.lora={rank: 2, targets: [q_proj]}", "optim.lr=0.1", "train.steps=2"
    moe_train.train(None, "model.pretrained=base", *tuning, *lora, "run.dir=first")
    shutil.rmtree("base")
    moe_train.train(None, "run.init_from=first", *tuning, *lora, "run.dir=second")
    shutil.copytree("second/checkpoints/step-000002", "alone")
    shutil.rmtree("first")
    shutil.rmtree("second")
    done = moe_train.export("alone", "out", dtype="original")
    assert done.architecture == "Qwen3VLMoeForConditionalGeneration"
    exported = load_file("out/model.safetensors")
    assert exported.keys() == tensors.keys()
    changed = {key for key in tensors if bits(exported[key]) != bits(tensors[key])}
    assert changed == {key for key in tensors if "self_attn.q_proj" in key}
    assert Path("out/video_preprocessor_config.json").read_text() == '{"fps": 2}'
    assert "text_only" not in Path("out/config.json").read_text()
    assert "AutoModelForMultimodalLM.from_pretrained" in Path("out/README.md").read_text()
    assert moe_train.generate("out", "a", max_new_tokens=3, temperature=0) is not None


@pytest.mark.usefixtures("tensors")
def test_the_vision_tower_takes_room_once_and_only_an_export_needs_it_intact(tuning):
    overrides = "model.pretrained=base", *tuning, "checkpoint.every=1", "optim.schedule=constant"
    run = moe_train.train(None, *overrides, "train.steps=2", "run.dir=run")
    files = sorted(run.dir.glob("**/original/model.safetensors"))
    assert (len(files), len({path.stat().st_ino for path in files})) == (3, 1)
    manifest = (run.dir / "checkpoints/step-000002/manifest.json").read_text()
    assert "visual" not in " ".join(json.loads(manifest)["tensors"])
    intact = files[0].read_bytes()
    files[0].write_bytes(intact[:-1] + b"?")
    assert moe_train.train("run/config.yaml", "train.steps=3").step == 3
    Path("base").rename("away")
    with pytest.raises(moe_train.UserError, match="safetensors does not match its checksum"):
        moe_train.export("run", "out")
    assert not Path("out").exists()
    Path("away").rename("base")
    moe_train.export("run", "out")
    restored = run.dir / "checkpoints/step-000003/original/model.safetensors"
    assert restored.read_bytes() == intact


def test_a_run_that_took_the_text_model_out_of_its_wrapper_goes_on_so(tuning, monkeypatch):
    """As the first release did."""
    overrides = f"model.pretrained={saved('qwen3_5_moe')}", *tuning, "checkpoint.every=2"
    overrides += "train.steps=3", "train.lora.rank=2"
    with monkeypatch.context() as released:
        released.setattr(pretrained, "mark_text_only", lambda _: None)
        released.setattr(pretrained, "write_original", lambda *_: None)
        released.setattr(pretrained.TransformersSource, "origin_of", lambda *_: None)
        released.setattr(Callback, "on_save", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            moe_train.train(None, *overrides)
    run = moe_train.train(None, *overrides)
    assert (run.dir.name, status_of(run.dir)["outcome"]) == ("qwen3_5_moe", "finished")
    assert moe_train.export(run.dir, "out").architecture == "Qwen3_5MoeForCausalLM"
    assert moe_train.export(run.dir, "adapter", format="adapter").difference < 1e-4


def test_an_infinity_that_a_manifest_has_as_null_is_read_as_one(tuning):
    run = moe_train.train(None, f"model.pretrained={saved('nemotron_h')}", *tuning, "train.steps=1")
    path = run.dir / "checkpoints/step-000001/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"]
    manifest["backbone"]["time_step_limit"] = [0.0, None]
    path.write_text(json.dumps(manifest))
    assert list(moe_train.load_model(run.dir).config.time_step_limit) == [0, math.inf]


def test_a_user_s_folder_named_original_is_never_touched(quick, tuning):
    for name in ("scratch", "tuned"):
        Path(name, "original").mkdir(parents=True)
        Path(name, "original", "index.json").write_text("{}")
    run = moe_train.train(None, *quick, "train.steps=1", "run.dir=scratch")
    assert not list(run.dir.glob("checkpoints/*/original"))
    with pytest.raises(moe_train.UserError, match="original for itself"):
        moe_train.train(None, f"model.pretrained={saved('mixtral')}", *tuning, "run.dir=tuned")
    assert [path.read_text() for path in Path().glob("*/original/*")] == ["{}", "{}"]


@pytest.mark.usefixtures("tensors")
def test_a_wrapper_s_export_has_the_positions_of_its_last_stage(tuning):
    stage = "stages={step: 1, rope_theta: 1e6, seq_len: 256}", "train={steps: 1, lora: {rank: 2}}"
    moe_train.train(None, "model.pretrained=base", *tuning, *stage, "run.dir=run")
    text = transformers.AutoConfig.from_pretrained(moe_train.export("run", "out").dir).text_config
    assert (text.rope_parameters["rope_theta"], text.max_position_embeddings) == (1e6, 256)
    with pytest.raises(moe_train.UserError, match="another RoPE base"):
        moe_train.export("run", "adapter", format="adapter")
