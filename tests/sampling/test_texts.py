from itertools import count, islice

import pytest
import torch

import moe_train
from moe_train.models.generation import Sampling
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.texts import complete


@pytest.fixture(scope="module")
def loaded(finished_run):
    return moe_train.load_model(finished_run.dir), moe_train.load_tokenizer(finished_run.dir)


def test_rows_come_in_order_from_an_endless_source_though_they_end_out_of_order(loaded):
    read = []
    rows = (read.append(n) or PromptRow.of_ids([1 + n % 50], n) for n in count())
    sampling = Sampling(12, torch.device("cpu"), stop_ids=tuple(range(60)))
    completed = list(islice(complete(*loaded, rows, sampling, samples=2, slots=4), 20))
    assert [each.row.number for each in completed] == list(range(20))
    assert all([c.number for c in each.completions] == [0, 1] for each in completed)
    assert len({len(c.ids) for each in completed for c in each.completions}) > 3
    assert len(read) < 100
