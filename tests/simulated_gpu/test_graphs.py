"""Decoding steps as CUDA graphs."""

import pytest
import torch

import moe_train
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.sampling.replay import EAGER_STEPS, Replays
from tests.support.cuda.ranks import on_gpu
from tests.support.families import saved
from tests.support.replays import assert_replayed_as_eager, counted_replays
from tests.support.sampling import GREEDY


def decode_both_ways(folder, backend):
    model = moe_train.load_model(folder, "cuda", dtype="bf16")
    for layer in moe_layers(model):
        layer.stack.backend = backend
    assert_replayed_as_eager(model, GREEDY._replace(device=model.device, routes=True))


@pytest.mark.matrix
@pytest.mark.parametrize(("family", "backend"), [("qwen3_moe", "grouped"), ("gpt_oss", "triton")])
def test_a_graph_gives_the_eager_tokens_and_routes(family, backend):
    on_gpu(decode_both_ways, saved(family), backend)


def sums_and_obstacle(waits):
    """Add 1 to a number on the device at each step, perhaps with a wait that no op's tag shows."""
    total = torch.zeros(1, device="cuda")

    def step():
        if waits:
            torch.cuda.synchronize()
        return total.add_(1) * 2

    replays = Replays(torch.nn.Identity(), total.device)
    with counted_replays() as replayed:
        sums = [replays.run(step).item() for _ in range(EAGER_STEPS + 5)]
    return sums, replayed.call_count, replays.obstacle


@pytest.mark.parametrize(
    ("waits", "replayed", "obstacle"), [(False, 3, None), (True, 0, "it waits for the GPU")]
)
def test_a_step_is_captured_unless_it_waits(waits, replayed, obstacle):
    sums = [2.0 * step for step in range(1, EAGER_STEPS + 6)]
    assert on_gpu(sums_and_obstacle, waits) == (sums, replayed, obstacle)
