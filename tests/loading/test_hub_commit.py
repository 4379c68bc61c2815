"""A hub model whose `main` moves. The hub's cache is real, and stands for the hub offline."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import moe_train
from moe_train import UserError
from moe_train.extensions.head_gates.sentence_encoder import SentenceEncoder
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from moe_train.loading.transformers_source import TransformersSource
from tests.loading.test_peft_adapters import tuned_with_peft
from tests.support.families import assert_same_logits, saved, saved_encoder, stock
from tests.support.layouts import assert_same_run, copy_until

OLD, NEW = "a" * 40, "b" * 40
BASE = "model.pretrained=lab/base", "optim.lr=0", "train.steps=1"


@pytest.fixture
def push(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--lab--base"

    def commit(folder, name):
        snapshot = shutil.copytree(folder, repository / "snapshots" / name)
        for path in snapshot.glob("*.safetensors") if name == NEW else ():
            save_file({key: 2 * tensor for key, tensor in load_file(path).items()}, path)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(name)
        return snapshot

    return commit


def test_a_run_records_the_commit_and_its_config_loads_that_one_again(tuning, push):
    old = push(saved("mixtral"), OLD)
    first = moe_train.train(None, *tuning, *BASE, "run.dir=first")
    assert moe_train.load_config(first.dir).model.commit == OLD
    new = push(saved("mixtral"), NEW)

    again = moe_train.train(first.dir / "config.yaml", "run.dir=again")
    assert_same_logits(moe_train.load_model(again.dir, merge=True), stock(old))
    moe_train.train(None, *tuning, *BASE, "run.dir=first", "train.steps=2")
    assert moe_train.load_config(first.dir).model.commit == OLD
    with pytest.raises(UserError, match=f"model.commit is {OLD}, but lab/base main is now {NEW}"):
        moe_train.train(first.dir / "config.yaml", "run.dir=other", "model.revision=main")
    fresh = moe_train.train(None, *tuning, *BASE)
    assert moe_train.load_config(fresh.dir).model.commit == NEW
    assert_same_logits(moe_train.load_model(fresh.dir, merge=True), stock(new))


def test_all_files_are_of_one_commit_though_the_branch_moves_meanwhile(push):
    old = push(saved("llama"), OLD)
    files = TransformersSource("lab/base")
    push(saved("llama"), NEW)
    assert files.tensor("model.norm.weight").equal(stock(old).model.norm.weight)
    assert files.frozen().revision == OLD


def test_so_is_a_models_own_code(push):
    folder = Path(shutil.copytree(saved("llama"), "base"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "pinned", "auto_map": classes})
    )
    for name in (OLD, NEW):
        (folder / "own.py").write_text(
            "from transformers import LlamaConfig, LlamaForCausalLM\n"
            "class OwnConfig(LlamaConfig):\n    model_type = 'pinned'\n"
            f"class OwnModel(LlamaForCausalLM):\n    config_class, commit = OwnConfig, {name!r}\n"
        )
        push(folder, name)
    assert TransformersSource("lab/base", OLD, trusted=True).skeleton().commit == OLD


def test_an_encoder_is_pinned_too(push):
    push(saved_encoder(), OLD)
    encoder = SentenceEncoder("lab/base")
    push(saved_encoder(), NEW)
    assert SentenceEncoder("lab/base", encoder.revision).fingerprint() == encoder.fingerprint()
    assert SentenceEncoder("lab/base").fingerprint() != encoder.fingerprint()


def test_an_adapter_on_the_hub_opens_at_its_commit(push):
    expected = tuned_with_peft(saved("qwen3"))
    push("adapter", OLD)
    source = open_source("lab/base")
    assert source.revision == OLD
    assert_same_logits(materialize(source), expected)


def test_a_teacher_stays_at_its_commit(tuning, push):
    push(saved("llama"), OLD)
    student = f"model.pretrained={saved('qwen3')}", "train.steps=2", "checkpoint.every=1"
    distil = "objective={name: distill, teacher: lab/base}"
    run = moe_train.train(None, *tuning, *student, distil).dir
    push(saved("llama"), NEW)
    assert_same_run(moe_train.train(copy_until(run, 1)).dir, run)
