"""A source of batches may sample from the model, and keep state in the checkpoints."""

import pytest
import torch

import moe_train
from moe_train.training import batches
from moe_train.training.batches import CorpusBatches
from moe_train.training.plan import resolve
from moe_train.training.request import read_request
from tests.support.layouts import copy_until
from tests.support.runs import repeatable_lines, series


class SelfLabelled(CorpusBatches):
    """Every other step labels its sequences with the model's guesses. The next one reuses those."""

    labels = None
    inputs = None  # the last that it has labelled

    def micro_batches(self, run):
        if run.step % 2:
            [batch] = self.read(run.step, run.rank)
            SelfLabelled.inputs = batch.input_ids
            with run.model() as model:
                self.labels = model(input_ids=batch.input_ids).logits.argmax(-1).tolist()
        else:
            [batch] = self.read(run.step - 1, run.rank)
        labels = torch.tensor(self.labels)
        run.log({"source/label_sum": labels.sum()})
        return [batch._replace(targets=labels.where(batch.valid, -100))]

    def state(self):
        return {"labels": self.labels}

    def restore(self, state):
        self.labels = state["labels"]


def test_a_source_reads_the_weights_being_trained_and_resumes_between_two_updates(
    quick, monkeypatch
):
    monkeypatch.setattr(batches, "CorpusBatches", SelfLabelled)
    run = moe_train.train(None, *quick, "checkpoint={every: 1, keep: 9}", "optim.lr=0.05").dir
    label_sums = series(run, "source/label_sum")
    assert label_sums[1] == label_sums[2] != label_sums[3] == label_sums[4]

    def label_sum_after(step):
        model = moe_train.load_model(run / f"checkpoints/step-{step:06d}")
        return model(input_ids=SelfLabelled.inputs).logits.argmax(-1).sum()

    assert label_sum_after(4) == label_sums[5] != label_sum_after(1)

    resumed = moe_train.train(copy_until(run, 3))
    assert repeatable_lines(resumed.dir) == repeatable_lines(run)


def test_a_tool_without_a_run_refuses_a_source_that_needs_one(quick, monkeypatch):
    plan = resolve(read_request(None, quick))
    monkeypatch.setattr(batches, "make_batch_source", SelfLabelled)
    with pytest.raises(moe_train.UserError, match="SelfLabelled makes its batches only in a run"):
        batches.stored_batches(plan.workload, plan.corpus.train)
