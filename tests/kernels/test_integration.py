import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import moe_train_kernels
from moe_train_kernels import bench, integration

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}


@pytest.mark.parametrize(
    ("family", "settings", "misfit"),
    [
        ("mixtral", {"num_local_experts": 4}, None),
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 8}, None),
        ("mixtral", {"num_local_experts": 4, "hidden_act": "mish"}, "another activation"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, None),
    ],
)
def test_stock_models_give_their_own_loss_and_gradients(
    family, settings, misfit, monkeypatch, caplog
):
    moe_train_kernels.register()
    calls, op = [], integration.swiglu_experts
    monkeypatch.setattr(
        integration, "swiglu_experts", lambda *x, **k: calls.append(1) or op(*x, **k)
    )
    results, ids = [], torch.arange(24).view(2, 12)
    for name in ("eager", "moe_train"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SIZES, **settings)
        model = AutoModelForCausalLM.from_config(config, experts_implementation=name)
        loss = model(input_ids=ids, labels=ids).loss
        results.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results)
    assert len(calls) == (0 if misfit else 2)
    assert misfit is None or f"have {misfit}" in caplog.text


def test_the_benchmark_pairs_each_round_and_counts_what_is_saved(monkeypatch):
    times = {"ours": [1.0, 2.0, 4.0], "peer": [3.0, 4.0, 20.0]}
    _, peer = bench.summarise("case", times, {"ours": 1, "peer": 2}, at_peak=1.0)
    assert (peer.seconds, peer.ratio, peer.share_of_peak) == (4, 3, 0.25)

    monkeypatch.setitem(bench.SHAPES, "small", bench.Shape(64, 16, 8, 8, 2))
    monkeypatch.setattr(bench, "keep_freed_memory", lambda: False)
    timings = list(bench.bench_layers(["small"], 2, {}))
    assert [timing.contestant for timing in timings[1:3]] == ["grouped_mm", "eager"]
    size = bench.bench_device()[1].itemsize
    assert timings[0].memory == size * (64 * 16 + 128 * 16 + 128) + 8 * (128 + 9)
    assert (bench._indices(bench.SHAPES["finer"], crowded=True) == 0).float().mean() == 0.25
