"""Packed documents never see each other."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import BloomConfig, BloomForCausalLM
from transformers.models.lfm2_moe import modeling_lfm2_moe

import moe_train
from moe_train.data.packing import as_batch, documents_in, grouped_by_length
from moe_train.models import isolation
from tests.families.tiny import saved, stock
from tests.support.models import NO_LOSSES, tiny_model
from tests.support.pairs import dpo_settings, pairs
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


IDS, POSITIONS = torch.arange(24).view(2, 12), torch.tensor([[*range(5), *range(7)]] * 2)
PACKED = {"input_ids": IDS, "position_ids": POSITIONS}


def jamba():
    return stock("jamba", saved("jamba"))


def mixtral():
    return stock("mixtral", saved("mixtral"))


@torch.no_grad()
def loss_of_each_alone(model, **by_token):
    """The mean loss of `PACKED`, with a call of the model for each document."""
    total = 0
    for row, part in product(range(2), (slice(5), slice(5, 12))):
        ids = IDS[row, part]
        further = {name: tensor[None, row, part] for name, tensor in by_token.items()}
        logits = model(ids[None], **further).logits[0]
        total += cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
    return total / 20


def step_loss(model, batch, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return moe_train.train_step(model, batch, optimizer, balance=NO_LOSSES, **options).loss


@pytest.mark.parametrize("make", [jamba, bloom])
def test_train_step_gives_a_model_that_would_mix_them_each_document_alone(make):
    model = make()
    expected = loss_of_each_alone(model)
    assert step_loss(model, PACKED) == pytest.approx(expected, abs=1e-5)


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


def next_token_loss(model, batch):
    labels = batch["input_ids"].where(batch["position_ids"] > 0, -100)
    return model(**batch, labels=labels).loss


class Shifted(nn.Module):
    """A user's wrapper, with a further input that is added to the embeddings."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, shift, **options):
        embedded = self.inner.get_input_embeddings()(ids) + shift.view(len(ids), -1, 1)
        return self.inner(inputs_embeds=embedded, **options)


@pytest.mark.parametrize("make", [jamba, bloom, mixtral])
def test_a_further_key_is_cut_with_the_documents_also_inside_a_wrapper(make):
    model, shift = Shifted(make()), torch.linspace(-1, 1, 24).view(2, 12)
    expected = loss_of_each_alone(model, shift=shift)
    assert step_loss(model, PACKED | {"shift": shift}) == pytest.approx(expected, abs=1e-5)


def test_a_key_without_an_entry_for_each_token_is_refused_only_if_documents_are_packed():
    model, shift = Shifted(jamba()), torch.tensor([0.5, -0.5])
    with pytest.raises(moe_train.UserError, match="`shift` cannot be cut into documents"):
        step_loss(model, PACKED | {"shift": shift})
    expected = cross_entropy(model(IDS, shift).logits[:, :-1].mT, IDS[:, 1:]).item()
    assert step_loss(model, {"input_ids": IDS, "shift": shift}) == pytest.approx(expected)


@pytest.mark.parametrize("mask", [{}, {"attention_mask": torch.ones_like(IDS)}])
@pytest.mark.parametrize("make", [mixtral, tiny_model])
def test_neither_a_cache_nor_a_mask_joins_the_documents_of_a_loss_function(make, mask):
    model = make()
    expected = loss_of_each_alone(model)
    found = step_loss(model, PACKED | mask, loss=next_token_loss)
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "loss", "message"),
    [
        (jamba, next_token_loss, "give each document a sequence of its own"),
        (bloom, next_token_loss, "give each document a sequence of its own"),
        (mixtral, lambda model, _: model(IDS, labels=IDS).loss, "without its position_ids"),
    ],
)
def test_a_loss_function_that_would_join_them_is_refused(make, loss, message):
    with pytest.raises(moe_train.UserError, match=message):
        step_loss(make(), PACKED, loss=loss)


def test_a_loss_function_may_give_a_recurrent_model_whole_documents():
    model, batch = jamba(), {"input_ids": IDS, "position_ids": torch.arange(12).expand(2, 12)}
    expected = model(IDS, labels=IDS).loss.item()
    assert step_loss(model, batch, loss=next_token_loss) == pytest.approx(expected)


class WithAnswers(moe_train.Objective):
    """The next token's loss, by way of `answers`, in which padding is no zero."""

    def prepare(self, batch):
        return batch._replace(answers={"wanted": batch.targets})

    def count(self, batch):
        return (batch.answers["wanted"] >= 0).sum()

    def loss(self, model, batch):
        return cross_entropy(self.logits(model, batch).mT, batch.answers["wanted"], reduction="sum")


def test_an_objective_with_answers_gets_each_document_alone(tuning):
    overrides = f"model.pretrained={saved('lfm2_moe')}", *tuning, "train.steps=2"
    overrides += "data.seq_len=128", "balance.load=0"
    expected = moe_train.train(None, *overrides)
    actual = moe_train.train(None, *overrides, f"objective.name={__name__}:WithAnswers")
    for name in ("train/loss", "val/loss"):
        assert series(actual.dir, name) == pytest.approx(series(expected.dir, name), abs=1e-5)


def test_validation_keeps_a_recurrent_models_pairs_together(tuning):
    """With each pair's answers exchanged, the margin must change its sign and nothing else."""
    held_out = pairs(3, seed=1)
    exchanged = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in held_out]
    margins = []
    for rows in (held_out, exchanged):
        overrides = f"model.pretrained={saved('lfm2_moe')}", *tuning, *dpo_settings(pairs(9), rows)
        run = moe_train.train(None, *overrides, "train={steps: 2, batch_size: 2}", "optim.lr=0.01")
        margins.append(run.metrics["val/reward_margin"])
    assert margins[0] > 0.01
    assert margins[1] == pytest.approx(-margins[0], abs=1e-5)


def test_doge_is_refused_with_experts_and_trains_without(tuning):
    with pytest.raises(moe_train.UserError, match="sees its own future"):
        moe_train.train(None, f"model.pretrained={saved('doge')}", *tuning)
    sparse = stock("doge", saved("doge"))
    for options in ({}, {"loss": next_token_loss}):
        with pytest.raises(moe_train.UserError, match="sees its own future"):
            step_loss(sparse, PACKED, **options)
    sparse.config.is_moe = False
    dense = type(sparse)(sparse.config)
    assert step_loss(dense, PACKED) == pytest.approx(loss_of_each_alone(dense), abs=1e-5)
