"""`train_step` on engines that a user has built, against one plain process."""

import math
import os

import pytest
import torch
import torch.distributed as dist

import moe_train
from tests.support.engines import LAYOUTS, wrap
from tests.support.layouts import sampled
from tests.support.models import (
    ALL_LOSSES,
    assert_close,
    norm,
    ragged_batch,
    split,
    tiny_model,
    weights_of,
)
from tests.support.ranks import run_ranks

MODEL = "model.moe={shared_experts: 1, dense_layers: 1}", "model.layers=3"
OPTIONS = {
    "balance": {**ALL_LOSSES, "scope": "global", "bias_rate": 0.01},
    "clip": 1.5,  # above DeepSpeed's own default of 1
    "component_clip": {"attention": 0.8},
    "lr": 0.1,
}


def own_part(batch, accumulation):
    return split(split(batch, dist.get_world_size())[dist.get_rank()], accumulation)


def three_steps(model, wrapped, optimizer, batches_of):
    """The second has a NaN on the last rank."""
    results = []
    for step in range(3):
        poisoned = step == 1 and os.environ.get("RANK", "1") == "1"
        hook = model.model.norm.register_forward_hook(
            lambda _, __, output, factor=math.nan if poisoned else 1: output * factor
        )
        batches = batches_of(ragged_batch(step))
        results.append(moe_train.train_step(wrapped, batches, optimizer, **OPTIONS))
        hook.remove()
    return results


def train_on_layout(zero, accumulation):
    model = tiny_model(*MODEL, f"train.activation_checkpointing={accumulation > 1}")
    wrapped, optimizer, gather = wrap(model, zero, accumulation, model.model.layers)
    results = three_steps(model, wrapped, optimizer, lambda batch: own_part(batch, accumulation))
    return results, gather(), dict(model.named_buffers()), getattr(wrapped, "global_steps", 3)


@pytest.fixture(scope="module")
def one_process():
    model = tiny_model(*MODEL)
    results = three_steps(model, model, torch.optim.SGD(model.parameters()), lambda batch: batch)
    assert [result.applied for result in results] == [True, False, True]
    assert results[0].clipped_norms["total"] == pytest.approx(1.5, rel=1e-5)
    assert results[0].grad_norms["attention"] > 0.8
    return results, weights_of(model), dict(model.named_buffers())


@pytest.mark.parametrize(
    ("layout", "accumulation"),
    sampled(
        [*((name, 2) for name in LAYOUTS), ("zero2", 1)],
        [("ddp", 2), ("fsdp", 2), ("zero2", 2), ("zero3", 2)],
    ),
)
def test_two_ranks_step_skip_and_clip_as_one_process_does(layout, accumulation, one_process):
    expected, weights, buffers = one_process
    for results, *state, steps in run_ranks(2, train_on_layout, LAYOUTS[layout], accumulation):
        assert [result.applied for result in results] == [True, False, True]
        assert steps == 3
        assert_close(state, [weights, buffers])
        for ours, theirs in zip(results[::2], expected[::2], strict=True):
            assert (ours.tokens, ours.lr) == (theirs.tokens, 0.1)
            assert ours.loss == pytest.approx(theirs.loss, rel=1e-6)
            assert ours.aux == pytest.approx(theirs.aux, rel=1e-5)
            assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-5)
            assert_close(ours.routing[1:], theirs.routing[1:])


def update_size(zero, settings, options):
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True  # torch can; DeepSpeed declines on a CPU
    model = tiny_model("model.moe.top_k=4")
    engine, _, gather = wrap(model, zero, 2, **settings)
    before = gather()
    result = moe_train.train_step(engine, own_part(ragged_batch(), 2), lr=1, **options)
    return result, norm(after - before[name] for name, after in gather().items())


def test_the_engines_own_threshold_applies_once_and_a_second_one_is_refused():
    [(_, size), _] = run_ranks(2, update_size, {"stage": 2}, {"gradient_clipping": 0.3}, {})
    assert size == pytest.approx(0.3, rel=1e-4)
    with pytest.raises(AssertionError, match=r"clip is 2, but .* gradient_clipping is 0.3"):
        run_ranks(1, update_size, {"stage": 0}, {"gradient_clipping": 0.3}, {"clip": 2})


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (2, {"fp16": {"enabled": True, "initial_scale_power": 8}}),
        (3, {"bf16": {"enabled": True}}),
        (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    ],
)
def test_sixteen_bit_engines_report_true_norms_and_clip_to_the_threshold(stage, settings):
    model = tiny_model("model.moe.top_k=4")
    exact = moe_train.train_step(model, ragged_batch(), torch.optim.SGD(model.parameters()))
    [(result, size), _] = run_ranks(2, update_size, {"stage": stage}, settings, {"clip": 1.5})
    assert result.grad_norms == pytest.approx(exact.grad_norms, rel=0.03)
    assert size == pytest.approx(1.5, rel=2e-3)


def test_an_engine_whose_shards_we_cannot_find_is_refused():
    with pytest.raises(AssertionError, match=r"round_robin_gradients .* is not supported"):
        run_ranks(1, update_size, {"stage": 2, "round_robin_gradients": True}, {}, {})


def hundred_bias_updates():
    model = tiny_model("model.layers=1", "model.moe={experts: 2, top_k: 1}")
    bias = model.model.layers[0].mlp.gate.selection_bias
    bias += torch.tensor([1.0, 3.0])  # the first expert is never chosen
    engine, _, _ = wrap(model, {"stage": 2}, 1, bf16={"enabled": True})
    for _ in range(100):
        moe_train.train_step(engine, ragged_batch(rows=1), lr=0, balance={"bias_rate": 0.001})
    return model.lm_head.weight.dtype, model.model.layers[0].mlp.gate.selection_bias.tolist()


def test_a_hundred_bias_updates_add_up_under_deepspeeds_bf16():
    [(dtype, bias)] = run_ranks(1, hundred_bias_updates)
    assert dtype == torch.bfloat16
    assert bias == pytest.approx([1.1, 2.9], abs=1e-4)
