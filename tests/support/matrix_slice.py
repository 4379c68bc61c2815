"""A pytest plugin that keeps one slice of the tests, so that CI covers the matrix over its runs."""

import zlib

import pytest

SLICES = 5


def pytest_addoption(parser):
    parser.addoption("--slice", help=f"a commit's hash, or a slice's number from 0 to {SLICES - 1}")


def is_in_slice(test, commit):
    return zlib.crc32(test.encode()) % SLICES == int(commit, 16) % SLICES


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    commit, kept, dropped = config.getoption("slice"), [], []
    for item in items:
        is_kept = item.get_closest_marker("every_slice") or is_in_slice(item.nodeid, commit)
        (kept if is_kept else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
