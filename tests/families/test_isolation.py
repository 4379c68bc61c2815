"""Packed documents never see each other."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BloomConfig, BloomForCausalLM
from transformers.models.lfm2_moe import modeling_lfm2_moe

import moe_train
from moe_train.data.packing import as_batch, documents_in, grouped_by_length
from moe_train.models import isolation
from tests.families.tiny import saved, stock
from tests.support.models import NO_LOSSES
from tests.support.runs import series


@given(st.lists(st.integers(1, 400), min_size=1, max_size=30))
def test_grouping_keeps_each_document_and_bounds_the_padding(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.arange(sum(lengths))[None] + 1
    packed = as_batch({"input_ids": ids, "position_ids": positions})
    groups = grouped_by_length(list(documents_in(packed)), 800)
    rows = [x[v].tolist() for g in groups for x, v in zip(g.input_ids, g.valid, strict=True)]
    assert sorted(rows) == [part.tolist() for part in ids[0].split(lengths)]
    for ids, targets, _, valid, *_ in groups:
        assert valid.numel() <= 800
        assert valid.shape[1] <= max(128, 2 * valid.sum(1).min())
        assert (targets != -100).sum(1).tolist() == (valid.sum(1) - 1).tolist()
        assert (targets == ids + 1)[targets != -100].all()


def bloom():
    """It has no layer that would tell, but it ignores the positions."""
    sizes = {"vocab_size": 30, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    return BloomForCausalLM(BloomConfig(**sizes, initializer_range=0.5))


@pytest.mark.parametrize("make", [lambda: stock("jamba", saved("jamba")), bloom])
def test_train_step_gives_a_model_that_would_mix_them_each_document_alone(make):
    model = make()
    ids, positions = torch.arange(24).view(2, 12), torch.tensor([[*range(5), *range(7)]] * 2)
    documents = [part[None] for row in ids for part in row.split([5, 7])]
    twin = copy.deepcopy(model)
    expected = sum(twin(x, labels=x).loss.item() * (x.numel() - 1) for x in documents) / 20
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = {"input_ids": ids, "position_ids": positions}
    result = moe_train.train_step(model, batch, optimizer, balance=NO_LOSSES)
    assert result.loss == pytest.approx(expected, abs=1e-5)


def test_eval_and_the_dynamics_keep_them_apart_too(tuning, corpus_file):
    overrides = f"model.pretrained={saved('lfm2_moe')}", *tuning, "dynamics.enabled=true"
    run = moe_train.train(None, *overrides, "train.steps=1", "data.seq_len=128")
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(run.metrics["val/loss"])
    assert any((run.dir / "dynamics").iterdir())


@pytest.mark.parametrize(("heeds", "said"), [(True, "their boundaries"), (False, "of its own")])
def test_boundaries_are_passed_if_the_kernels_heed_them(heeds, said, tuning, monkeypatch, capsys):
    """With a stand-in for causal-conv1d's kernel, which needs a GPU."""
    overrides = f"model.pretrained={saved('lfm2_moe')}", *tuning, "train.steps=2", "balance.load=0"
    overrides += ("data.seq_len=128",)
    expected, plain = moe_train.train(None, *overrides), modeling_lfm2_moe.causal_conv1d_fn

    def kernel(x, *args, seq_idx=None, **_):
        sizes = seq_idx[0].bincount().tolist() if heeds and seq_idx is not None else x.shape[2]
        return torch.cat([plain(part, *args) for part in x.split(sizes, 2)], 2)

    monkeypatch.setattr(modeling_lfm2_moe, "causal_conv1d_fn", kernel)
    monkeypatch.setattr(isolation, "_has_kernels", lambda _: True)
    capsys.readouterr()
    actual = moe_train.train(None, *overrides)
    assert said in " ".join(capsys.readouterr().out.split())
    for name in ("train/loss", "val/loss"):
        assert series(actual.dir, name) == pytest.approx(series(expected.dir, name), abs=1e-5)


def test_a_batch_that_cannot_be_regrouped_gets_a_warning(caplog):
    model, ids = stock("jamba", saved("jamba")), torch.arange(6)[None]
    moe_train.train_step(
        model,
        {"input_ids": ids, "position_ids": ids % 3},
        torch.optim.SGD(model.parameters(), lr=0),
        lambda model, batch: model(**batch, labels=ids).loss,
    )
    assert "JambaForCausalLM lets a document see" in caplog.text
