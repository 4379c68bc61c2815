"""The `[diag]` lines and the last sample are cheap, about what trains, and readable."""

import json
import re
import shutil
from pathlib import Path

import torch
from transformers import AutoTokenizer

import moe_train
from moe_train.training.callbacks import diagnosis
from tests.support.chats import template
from tests.support.families import saved, stock
from tests.support.templates import said


def test_the_extra_pass_does_not_grow_with_the_sequence_and_a_deep_model_fits_a_line(
    quick, monkeypatch, capsys
):
    shapes, inspect = [], diagnosis.inspect

    def watched(model, batch):
        shapes.append(tuple(batch.input_ids.shape))
        return inspect(model, batch)

    monkeypatch.setattr(diagnosis, "inspect", watched)
    settings = "data.seq_len=128", "model.layers=7", "train.steps=1", "log.diag_steps=1"
    run = moe_train.train(None, *quick, *settings)
    assert shapes == [(1, 32)]
    [line] = re.findall(r"utilisation.*", capsys.readouterr().out)
    loads = {block: run.metrics[f"moe/layer_{block}/max_load"] for block in range(7)}
    shown = [loads[int(block)] for block in re.findall(r"L(\d)", line)]
    assert shown == sorted(loads.values(), reverse=True)[:4]
    assert line.endswith("(the least even of 7 layers)")


def test_a_fine_tune_shows_no_frozen_router_and_parts_the_roles_in_its_sample(tuning, capsys):
    base = shutil.copytree(saved("mixtral"), "base")
    tokenizer, model = AutoTokenizer.from_pretrained(base), stock(base)
    tokenizer.chat_template = template(end=tokenizer.eos_token)
    tokenizer.save_pretrained(base)
    with torch.no_grad():
        model.lm_head.weight *= 1000  # some pretrained models' logits are that large
    model.save_pretrained(base, max_shard_size="20KB")
    chats = ([said("user", f"{n}?"), said("assistant", "No.")] for n in range(200))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    settings = (
        "data.train=chats.jsonl",
        "train={steps: 1, lora: {rank: 2}}",
        "model.pretrained=base",
    )
    moe_train.train(None, *tuning, *settings, "log={diag_steps: 1, sample_tokens: 2}")
    out = capsys.readouterr().out
    assert "output logits" in out
    assert not re.search("router weight norms|WARNING", out)
    assert re.search(rf"Sample\nuser>\d+\?{re.escape(tokenizer.eos_token)}assistant>", out)
