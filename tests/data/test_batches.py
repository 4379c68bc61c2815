from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_train import UserError, load_config
from moe_train.config.batching import Batching
from moe_train.data.packing import as_batch, pack
from moe_train.data.sampler import Sampler, permute, validation_batches
from tests.support.corpora import corpus_of, texts_of
from tests.support.text import write_corpus, write_jsonl

END, SKIP = 256, -100


def sampler_of(sources, batching=(1, 4, 1), seed=0):
    data = load_config({"data": {"train": sources, "seq_len": 64}}).data
    return Sampler(corpus_of(sources).train, data, Batching(*batching), seed)


def test_packing_matches_a_hand_worked_example(corpus_file):
    corpus = corpus_of(corpus_file, val=write_jsonl(Path("val.jsonl"), ["\1\2", "\3\4\5\6"]))
    assert texts_of(corpus, corpus.val) == ["\1\2", "\3\4\5\6"]
    batch = pack([(corpus.val["data"], row) for row in range(3)], 5)
    assert batch.input_ids[:2].tolist() == [[END, 1, 2, END, 3], [4, 5, 6, 0, 0]]
    assert batch.targets.tolist() == [[1, 2, END, 3, 4], [5, 6, END, SKIP, SKIP], [SKIP] * 5]
    assert batch.position_ids[:2].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 0, 1]]
    assert batch.valid.sum(1).tolist() == [5, 3, 0]


def test_no_label_of_a_users_batch_crosses_a_document_or_padding():
    batch = as_batch(
        {
            "input_ids": torch.tensor([[9, 1, 2, 3, 4, 5, 9]]),
            "labels": torch.tensor([[9, 1, 2, 3, 4, SKIP, 9]]),
            "attention_mask": torch.tensor([[0, 1, 1, 1, 1, 1, 0]]),
            "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
        }
    )
    assert batch.targets.tolist() == [[SKIP, 2, SKIP, 4, SKIP, SKIP, SKIP]]
    assert batch.position_ids.tolist() == [[0, 0, 1, 0, 1, 2, 0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention_mask": [[1, 0, 1]]}, "only at the ends"),
        ({"labels": [[1, 2]]}, "one shape"),
    ],
)
def test_a_malformed_batch_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        as_batch({k: torch.tensor(v) for k, v in {"input_ids": [[1, 2, 3]], **fields}.items()})


@given(st.integers(1, 300), st.integers(0, 2**62))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(corpus_file):
    sampler = sampler_of(corpus_file)
    rows = [sampler.row(draw)[1] for draw in range(2 * sampler.rows)]
    first, second = rows[: sampler.rows], rows[sampler.rows :]
    assert sorted(first) == sorted(second) == list(range(sampler.rows))
    assert first not in (second, sorted(first))
    assert first[:20] != [sampler_of(corpus_file, seed=1).row(draw)[1] for draw in range(20)]


def test_a_steps_rows_are_the_same_however_they_are_split(corpus_file):
    [whole] = sampler_of(corpus_file, (1, 12, 1)).micro_batches(10**9, rank=0)
    sampler = sampler_of(corpus_file, (2, 2, 3))
    parts = [batch for rank in (0, 1) for batch in sampler.micro_batches(10**9, rank)]
    assert torch.equal(torch.cat([batch.input_ids for batch in parts]), whole.input_ids)


def test_sources_mix_by_weight_or_else_by_size():
    paths = {n: write_corpus(Path(f"{n}.jsonl"), 40 * s, s) for s, n in enumerate("abc", 1)}
    weights = {"a": 5, "b": 1, "c": 2}
    weighted = sampler_of({n: {"path": paths[n], "weight": weights[n]} for n in paths})
    draws = Counter(weighted.row(draw)[0].info.name for draw in range(800, 880))
    assert draws == {"0": 50, "1": 10, "2": 20}
    by_size = sampler_of(paths)
    assert len({by_size.row(draw) for draw in range(by_size.rows)}) == by_size.rows


def test_a_corpus_smaller_than_one_batch_is_refused():
    with pytest.raises(UserError, match=r"too small.*train.batch_size=64"):
        sampler_of(write_corpus(Path("a.jsonl"), 5), (1, 64, 1))


def test_ranks_share_validation_in_equal_numbers_of_batches(corpus_file):
    store = corpus_of(corpus_file).val["data"]
    parts = [list(validation_batches(store, 7, Batching(3, 4, 1), rank)) for rank in range(3)]
    assert len({len(part) for part in parts}) == 1
    seen = torch.cat([batch.input_ids[batch.valid] for part in parts for batch in part])
    assert sorted(seen.tolist()) == sorted(store.tokens.tolist())
