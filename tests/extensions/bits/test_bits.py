import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_train
from moe_train.data.corpus import prepare_corpus
from moe_train.extensions.bits.codec import (
    COMPRESSED,
    RAW,
    SPELLINGS,
    bits_in,
    from_bits,
    in_view,
    to_bits,
)

RUNS = st.lists(st.tuples(st.sampled_from([0, 255, 1, 128]), st.integers(0, 40)), max_size=5)
ANY_BYTES = st.binary(max_size=200) | RUNS.map(
    lambda runs: b"".join(bytes([b]) * n for b, n in runs)
)


def spelt(ids):
    return " ".join(SPELLINGS[id_] for id_ in ids)


def test_a_hand_worked_example():
    bits = to_bits(b"Ca")
    assert "".join(map(str, bits)) == "010000111" + "011000011"
    assert spelt(in_view(bits, COMPRESSED)) == "<compressed> 0x1 1x1 0x4 1x3 0x1 1x2 0x4 1x2"
    assert spelt(in_view(to_bits(bytes(8)), COMPRESSED)) == "<compressed> 0x32 0x32 0x8"


@given(ANY_BYTES)
def test_both_views_round_trip(data):
    bits = to_bits(data)
    assert "".join(map(str, bits)) == "".join(f"{byte:08b}{byte.bit_count() % 2}" for byte in data)
    for view in (RAW, COMPRESSED):
        assert from_bits(bits_in(in_view(bits, view))) == (data, [])


@given(st.binary(min_size=1, max_size=50), st.integers(0, 10**6))
def test_a_flipped_bit_is_reported_and_the_rest_is_decoded(data, place):
    bits = to_bits(data)
    bits[place % len(bits)] ^= 1
    decoded, errors = from_bits(np.append(bits, [1, 0]))
    assert errors == [bad := place % len(bits) // 9]
    assert decoded[:bad] + decoded[bad + 1 :] == data[:bad] + data[bad + 1 :]


@pytest.mark.parametrize("start", [b"\xff\xd8\xff", b"\x1f\x8b", b"\n\n\0"])
def test_any_file_is_stored_packed_and_comes_back_whole(start, tmp_path):
    content = start + np.random.default_rng(0).bytes(1000) + b" \r\n"
    (tmp_path / "any.json").write_bytes(content)
    corpus = prepare_corpus(
        moe_train.load_config(None, "data={train: any.json, tokenizer: bits}").data
    )
    stores = corpus.train["data"], corpus.val["data"]
    rows = [store.row(n, 40)[0].ids for store in stores for n in range(store.row_count(40))]
    assert len(rows[0]) == 1 + 4 * 9
    assert from_bits(bits_in(np.concatenate(rows))) == (content, [])
    assert sum(store.data.nbytes for store in stores) == len(content)
