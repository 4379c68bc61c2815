"""What a validation puts through the model."""

from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.objectives.causal import Causal
from tests.support.families import saved, stock


def test_a_short_text_is_scored_without_the_rest_of_its_sequence(monkeypatch):
    lengths, loss = [], Causal.loss

    def spy(objective, model, batch):
        lengths.append(batch.input_ids.shape[1])
        return loss(objective, model, batch)

    monkeypatch.setattr(Causal, "loss", spy)
    Path("short.txt").write_text("A heron.")
    metrics = moe_train.evaluate(saved("mixtral"), data="short.txt", seq_len=64)
    ids = torch.tensor([[*b"A heron.", 256]])
    assert metrics["val/loss"] == pytest.approx(
        stock(saved("mixtral"))(ids, labels=ids).loss.item()
    )
    assert lengths == [16]
