import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import moe_train
from moe_train.cli import main
from tests.support.families import saved, stock
from tests.support.text import write_corpus, write_jsonl


def test_eval_of_a_folder_is_transformers_own_loss(capsys):
    folder, text = saved("granitemoe"), "The heron mends a net."
    ids = torch.tensor([[*text.encode(), 256]])  # its tokenizer adds no start token
    data = write_jsonl(Path("a.jsonl"), [text])
    assert main(["eval", str(folder), "--data", str(data), "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["val/loss"] == pytest.approx(stock(folder)(ids, labels=ids).loss.item())
    assert "step" not in metrics


def test_greedy_generation_from_a_folder_is_transformers_own():
    folder, ids = saved("granitemoe"), torch.tensor([[*b"The heron"]])
    written = stock(folder).generate(ids, max_new_tokens=6, do_sample=False)[0]
    expected = transformers.AutoTokenizer.from_pretrained(folder).decode(written)
    assert moe_train.generate(folder, "The heron", max_new_tokens=6, temperature=0) == expected


@pytest.mark.parametrize("router", ["softmax", "hash"])  # the second keeps our own class
def test_an_export_scores_as_its_run_does_at_any_length(router, quick):
    run = moe_train.train(None, *quick, f"model.moe.router={router}", "train.steps=1").dir
    moe_train.export(run, "out")
    data, losses = write_corpus(Path("a.jsonl"), 5), []
    for seq_len in (None, 8):
        ours, theirs = (moe_train.evaluate(m, data, seq_len=seq_len) for m in (run, "out"))
        assert theirs["val/loss"] == pytest.approx(ours["val/loss"])
        losses.append(ours["val/loss"])
    assert losses[0] != losses[1]


def test_a_hub_id_is_read_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--name/refs").mkdir(parents=True)
    data = write_corpus(Path("a.jsonl"), 2)
    for branch, commit, family in [("main", "a" * 40, "llama"), ("other", "b" * 40, "granitemoe")]:
        shutil.copytree(saved(family), refs.with_name("snapshots") / commit)
        (refs / branch).write_text(commit)
        found = moe_train.evaluate("owner/name", data, revision=branch)
        assert found == moe_train.evaluate(saved(family), data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval base", "has no validation text; give --data or --tasks"),
        ("eval base --data a.jsonl --seq-len 65", "the model takes at most 64"),
        ("eval base --data a.jsonl --seq-len 1", "seq_len must be greater than or equal to 2"),
        ("eval base --revision v2", "--revision is for a hub id"),
        ("generate base --budget 1", "a budget needs a run's training data"),
        ("generate base --chat", "has no chat template"),
        ("generate bare", "a model needs its tokenizer beside it"),
        ("generate adapter", "adapter_config.json"),
        ("generate runs/mistyped", "error: runs/mistyped is no folder here, and the hub"),
    ],
)
def test_what_a_transformers_model_cannot_do_is_explained(arguments, message, capsys):
    shutil.copytree(saved("llama"), "base")
    shutil.copytree(saved("llama"), "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text("{}")
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
