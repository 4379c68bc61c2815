"""Workloads for tests that need no model and no data."""

from moe_train.training.request import read_request


def workload_on(layout, source, overrides, ranks):
    return read_request(source, overrides).on_layout(layout, ranks).draft
