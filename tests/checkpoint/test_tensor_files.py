"""Reading and mapping safetensors files, against the library's own reader."""

import json
import mmap
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_train import UserError
from moe_train.checkpoint.tensor_files import TORCH_DTYPES, read_header
from moe_train.mapped_files import check_mapped_files, file_ranges

FILE = Path("weights.safetensors")


def written(**tensors):
    save_file(tensors, FILE, {"format": "pt"})
    return read_header(FILE)


def written_by_hand(header, size):
    """A file of that many zero bytes after its header, which take no room on the disk."""
    text = json.dumps(header).encode()
    FILE.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(FILE, 8 + len(text) + size)


def is_mapped():
    return str(FILE.absolute()) in Path("/proc/self/maps").read_text()


def test_every_dtype_and_shape_is_read_and_mapped_as_the_library_reads_it():
    raw = torch.randint(2, (5, 24), dtype=torch.uint8)
    tensors = {name: raw.clone().view(dtype) for name, dtype in TORCH_DTYPES.items()}
    stored = written(**tensors, scalar=torch.tensor(3.0), empty=torch.ones(0, 4))
    for key, expected in load_file(FILE).items():
        for tensor in (stored[key].read(), stored[key].map()):
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            assert tensor.flatten().view(torch.uint8).equal(expected.flatten().view(torch.uint8))
    for rows in (slice(1, 3), slice(3, 99), slice(2, 2)):
        assert stored["I32"].read(rows).equal(tensors["I32"][rows])


def test_a_file_is_mapped_only_while_a_view_lives_and_no_write_reaches_it():
    stored = written(ones=torch.ones(10))["ones"]
    assert stored.read().add_(1).tolist() == [2] * 10
    assert not is_mapped()
    view = stored.map().add_(2)
    assert is_mapped()
    assert pickle.loads(pickle.dumps(stored)).read().tolist() == [1] * 10
    del view
    assert not is_mapped()


def test_a_file_that_is_larger_than_memory_can_be_mapped():
    size = 4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    written_by_hand({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}, size)
    assert read_header(FILE)["a"].map()[-1] == 0
    FILE.unlink()


def test_a_misaligned_tensor_is_copied():
    byte = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    floats = {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]}
    written_by_hand({"byte": byte, "floats": floats}, 9)
    stored = read_header(FILE)["floats"]
    assert stored.offset % 4
    assert stored.map().data_ptr() % 4 == 0


@pytest.mark.parametrize("length", [0, 4, 20, -1])
def test_a_file_that_is_cut_short_is_refused(length):
    written(ones=torch.ones(10))
    FILE.write_bytes(FILE.read_bytes()[:length])
    with pytest.raises(UserError, match=r"weights.safetensors is damaged .* fetch it again"):
        read_header(FILE)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [(lambda: os.truncate(FILE, 100), "has changed since"), (FILE.unlink, "cannot read .* any")],
)
def test_a_file_that_changes_after_its_header_was_read_is_refused(harm, cause):
    stored = written(ones=torch.ones(10_000))["ones"]
    harm()
    for use in (stored.read, stored.map):
        with pytest.raises(UserError, match=cause):
            use()


def test_only_overwriting_a_mapped_file_is_a_fault():
    view = written(ones=torch.ones(10))["ones"].map()
    files = [each.file for each in file_ranges([view])]
    FILE.unlink()
    check_mapped_files(files)
    stored = written(ones=torch.zeros(10))["ones"]
    second = stored.map()
    check_mapped_files(files)
    assert view.tolist() == [1] * 10
    FILE.write_bytes(b"")
    with pytest.raises(UserError, match="has been overwritten while"):
        check_mapped_files(each.file for each in file_ranges([second]))
    with pytest.raises(UserError, match="has been overwritten while"):
        stored.map()


def test_the_ranges_are_the_joined_pages_of_views_and_never_other_memory():
    page = mmap.PAGESIZE
    stored = written(pages=torch.ones(9, page, dtype=torch.uint8))["pages"]
    assert 0 < stored.offset < page  # so each row lies on two pages
    view, private = stored.map(), torch.ones(page)
    ranges = file_ranges([view[7], private, view[0], view[1:3], view[1, :5]])
    assert [(each.offset // page, each.size // page) for each in ranges] == [(0, 4), (7, 2)]
    view.zero_()
    ranges[1].advise(mmap.MADV_DONTNEED)  # which drops the private copy of those pages
    assert view.all(1).nonzero().flatten().tolist() == [7]
