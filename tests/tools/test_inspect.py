"""`inspect` against transformers' own routers and experts, and its report in a browser."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

import moe_train
from moe_train.analysis.routes import explained_by_id
from moe_train.cli import main
from moe_train.errors import UserError
from moe_train.memory import fitting
from tests.support.browser import opened
from tests.support.families import saved, stock
from tests.support.routing import KINDS

TEXTS = {"digits": "0123456789", "markup": '<script>alert(1)</script>&"'}


@pytest.fixture
def files():
    for name, alphabet in TEXTS.items():
        Path(f"{name}.txt").write_text("".join(random.Random(0).choices(alphabet, k=55)))
    return [f"{name}.txt" for name in TEXTS]


@torch.no_grad()
def test_shares_and_saliency_are_those_of_stock_transformers(files):
    found = moe_train.inspect(saved("mixtral"), files)
    model, calls = stock(saved("mixtral")), []
    experts = model.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, given: calls.append(given)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved("mixtral"))
        for file in files:
            model(input_ids=torch.tensor([tokenizer.encode(Path(file).read_text())]))
    assert found.tokens == {name: len(call[0]) for name, call in zip(TEXTS, calls, strict=True)}
    hidden, indices, weights = map(torch.cat, zip(*calls, strict=True))
    for row in (row for row in found.experts if row["layer"] == 1):
        is_own = indices == row["expert"]
        norms = experts(hidden, indices, weights * is_own).norm(dim=1)
        assert row["share"] == pytest.approx(is_own.float().mean().item())
        assert row["saliency"] == pytest.approx((norms.sum() / is_own.sum()).item(), rel=1e-5)
        taken = [(own == row["expert"]).any(1).float().mean().item() for _, own, _ in calls]
        assert list(row["tokens_taken"].values()) == pytest.approx(taken)


def test_a_model_too_large_for_memory_gives_the_same_from_the_disk(files, monkeypatch, caplog):
    folder = saved("glm4_moe", torch.bfloat16)
    expected = moe_train.inspect(folder, files)
    monkeypatch.setattr(fitting, "physical_memory", lambda: 1)
    with caplog.at_level("INFO", "moe_train"):
        assert json.dumps(moe_train.inspect(folder, files)[:4]) == json.dumps(expected[:4])
    assert "offload is disk" in caplog.text


def test_the_token_id_explains_all_of_a_hash_and_nothing_of_chance():
    torch.manual_seed(0)
    ids, random_experts = torch.randint(50, (5000,)), torch.randint(8, (5000,))
    by_hash, by_chance = (torch.eye(8, dtype=torch.bool)[own] for own in (ids % 8, random_experts))
    assert explained_by_id(by_hash, ids)[0] == 1
    assert explained_by_id(by_chance, ids) == pytest.approx((1 / 8, 1 / 8), abs=0.03)
    assert explained_by_id(by_chance, torch.arange(5000))[0] < 0.15


def test_a_run_with_paths_and_groups_differs_from_its_start_and_not_from_itself(files, quick):
    run = moe_train.train(
        None, *quick, *KINDS["everything"], "checkpoint.every=1", "checkpoint.keep=9"
    ).dir
    same = moe_train.inspect(run, files, against=run).layers
    other = moe_train.inspect(run, files, against=run / "checkpoints/step-000001").layers
    assert [(row["same_choices"], row["agreement"]) for row in same] == [(1, pytest.approx(1))] * 2
    assert all(0.2 < row["same_choices"] < 1 for row in other)
    with pytest.raises(UserError, match="another tokenizer"):
        moe_train.inspect(run, files, against=saved("mixtral"))
    with pytest.raises(UserError, match="is a dense model"):
        moe_train.inspect(saved("llama"), files)


def test_the_command_prints_a_summary_and_its_report_keeps_text_as_text(files, browser, capsys):
    arguments = ["inspect", str(saved("olmoe")), "--data", files[0], "--data", files[1]]
    assert main(arguments) == 0
    assert "specialist  of digits  of markup" in capsys.readouterr().out
    for width in (1200, 360):
        page = opened(browser, "inspection.html", width)
    assert page.locator(".grids figcaption b").all_inner_texts() == [
        "Preference",
        "Load",
        "Saliency",
    ]
    assert page.locator("pre").nth(1).inner_text().endswith(Path(files[1]).read_text())
    assert main([*arguments[:4], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"][0]["specialisation"] is None
