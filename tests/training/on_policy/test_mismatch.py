"""What replay does when the sampler's routers are not quite the trainer's."""

from contextlib import contextmanager

import pytest
import torch

import moe_train
from moe_train.training.on_policy import source
from tests.support.families import saved
from tests.support.prompts import PLAIN_SGD, grpo_settings
from tests.support.runs import series


@contextmanager
def shaken(model):
    routers = [x for name, x in model.named_parameters() if name.endswith("gate.weight")]
    saved_weights = [weight.clone() for weight in routers]
    generator = torch.Generator().manual_seed(0)
    for weight in routers:
        weight += 0.2 * weight.std() * torch.randn(weight.shape, generator=generator)
    yield
    for weight, before in zip(routers, saved_weights, strict=True):
        weight.copy_(before)


def mismatch_of(*overrides):
    run = moe_train.train(None, *overrides).dir
    return [list(series(run, f"rl/{name}").values()) for name in ("route_mismatch", "mismatch_kl")]


@pytest.mark.parametrize("family", ["olmoe", "deepseek_v3"])
def test_replay_removes_a_planted_route_mismatch_and_lowers_the_kl(family, monkeypatch):
    def with_other_routers(model, *args, complete=source.complete, **options):
        with shaken(model):
            return list(complete(model, *args, **options))

    monkeypatch.setattr(source, "complete", with_other_routers)
    settings = *grpo_settings(model=saved(family)), *PLAIN_SGD, "objective.samples=8"
    routes, kl = mismatch_of(*settings)
    free_routes, free_kl = mismatch_of(*settings, "objective.replay=false")
    assert set(routes) == {0}
    assert sum(free_routes) / len(free_routes) > 0.02
    assert 0 < sum(kl) < sum(free_kl) / 2


def test_later_updates_keep_the_samplers_routes_though_the_routers_have_moved():
    settings = *grpo_settings(), *PLAIN_SGD, "objective.updates=4", "optim.lr=0.5"
    assert set(mismatch_of(*settings)[0]) == {0}
    first, *later = mismatch_of(*settings, "objective.replay=false")[0]
    assert first == 0 < min(later)
