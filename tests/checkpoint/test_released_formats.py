"""Run folders that earlier releases wrote. Later ones must open them, so never regenerate one.

format-1 was trained for 3 steps of AdamW under ZeRO-3 on two ranks. `expected.json` holds what
that run went on to do, and its logits at step 3.

format-2 is the same for QLoRA in nf4 on a Mixtral that was stored in bf16, under ZeRO-2 with expert
parallelism on two ranks.

format-3 is the same for LoRA on a gpt-oss in MXFP4, on one process, with its base in `original/`.

kinds-1 has other models, after 2 steps on one process, with their dynamics.

masked-experts trained `train.only_experts` of a gpt-oss in bf16 for 2 steps, when that key still
trained whole stacks under a mask. Its weight decay of 0.1 reached only the routers. Its int8
twin quantised all frozen matrices, which those stacks were not.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import moe_train
from moe_train.checkpoint.manifest import FORMAT_VERSION, read_manifest
from tests.support.runs import REPOSITORY, series

FIXTURES = sorted(REPOSITORY.glob("tests/fixtures/format-*"))


def test_the_current_format_has_a_fixture():
    assert FIXTURES[-1].name == f"format-{FORMAT_VERSION}"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_run_loads_exports_and_resumes(fixture):
    shutil.copytree(fixture, Path.cwd(), dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    ids = moe_train.load_tokenizer("run").encode(expected["text"])
    logits = moe_train.load_model("run", merge=True)(input_ids=torch.tensor([ids])).logits
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    moe_train.export("run", "exported", dtype="fp32")
    exported = AutoModelForCausalLM.from_pretrained("exported")
    logits = exported(input_ids=torch.tensor([ids])).logits
    assert logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    moe_train.train("run/config.yaml")
    assert list(series("run", "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.parametrize(
    "fixture", sorted(REPOSITORY.glob("tests/fixtures/kinds-*/*")), ids=lambda path: path.name
)
def test_every_kind_of_stored_run_is_reported_evaluated_and_resumed(fixture):
    shutil.copytree(fixture, Path.cwd(), dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert "Expert load" in moe_train.report("run").read_text()
    assert moe_train.analyze("run").routing
    assert moe_train.evaluate("run")["val/loss"] == pytest.approx(expected["val"], rel=1e-5)
    moe_train.train("run/config.yaml", "train.steps=4")
    assert list(series("run", "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("name", ["masked-experts", "masked-experts-int8"])
def test_a_run_that_masked_its_experts_resumes_with_state_for_the_trained_ones_alone(name):
    shutil.copytree(REPOSITORY / "tests/fixtures" / name, Path.cwd(), dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    stored = Path("run/checkpoints/step-000002")
    files = {path: path.read_bytes() for path in stored.rglob("*.*")}
    moe_train.train("run/config.yaml", "run.dir=run", "data.train=corpus.jsonl")
    assert list(series("run", "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-5)
    for step, logits in expected["logits"].items():
        model = moe_train.load_model(f"run/checkpoints/step-00000{step}", merge=True)
        actual = model(input_ids=torch.arange(8)[None]).logits[0, -1, :8]
        assert actual.tolist() == pytest.approx(logits, abs=1e-5)
    tensors = read_manifest(Path("run/checkpoints/step-000004")).tensors
    moments = [entry for key, entry in tensors.items() if re.match("optimizer.*experts", key)]
    assert [entry.shape[0] for entry in moments] == [2] * 8  # of two matrices and two biases
    assert {path: path.read_bytes() for path in files} == files
