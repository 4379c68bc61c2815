"""Reading routes and steering them must leave a pass free to run ahead of the device."""

from functools import partial

import pytest
import torch

import moe_train
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.route_reader import RouteReader
from tests.support.cuda.ledger import recording
from tests.support.cuda.ranks import on_gpu
from tests.support.families import saved
from tests.support.layouts import sampled
from tests.support.models import tiny_model

CHANGES = {"experts_per_token": 1, "ablate": {1: [0]}, "steer": {1: {2: 0.5}}}
KINDS = [("hash",), ("glm4_moe",), ("sigmoid",), ("gpt_oss",)]


def waits_in_a_pass(folder, router, changes):
    """Where a pass waits, with its routes read if it is steered."""
    model = moe_train.load_model(folder) if folder else tiny_model(f"model.moe.router={router}")
    model = model.to("cuda", torch.bfloat16).eval()
    for layer in moe_layers(model):
        layer.stack.backend = "grouped"
    forward = partial(model, input_ids=torch.arange(8, device="cuda")[None], use_cache=False)
    if changes:
        forward = partial(RouteReader(model).read, forward)
    with torch.no_grad(), moe_train.steering(model, **changes), recording() as ledger:
        forward()
    return {wait.place for wait in ledger.waits.elements()}


@pytest.mark.parametrize("kind", sampled(KINDS, KINDS[:2]))
def test_steering_and_reading_routes_add_no_wait(kind):
    folder = None if kind in ("hash", "sigmoid") else saved(kind)
    plain, steered = (on_gpu(waits_in_a_pass, folder, kind, changes) for changes in ({}, CHANGES))
    assert steered == plain
    assert not any(place.startswith("moe_train.routing") for place in plain)
