"""How much freed memory a run's heap keeps."""

import moe_train
from moe_train.engines.distributed import host
from tests.support.workloads import workload_on

MIB = 2**20


def noted_limits(monkeypatch):
    limits = []
    monkeypatch.setattr(host, "keep_freed_memory", limits.append)
    return limits


def test_a_run_keeps_little_until_its_model_is_known(quick, monkeypatch):
    limits = noted_limits(monkeypatch)
    moe_train.train(None, *quick, "train.steps=1")
    assert limits == [MIB, 128 * MIB]


def test_sharded_weights_and_a_wide_model_keep_less(monkeypatch):
    limits = noted_limits(monkeypatch)
    for width in (128, 2048):
        host.tune_allocator(workload_on("fsdp", None, [f"model.hidden_size={width}"], 2))
    assert limits == [32 * MIB, MIB]
