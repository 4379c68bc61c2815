import pytest
import torch
from torch.nn.functional import silu

import moe_train
from moe_train.config.seams import ROUTERS
from tests.support.models import assert_close


@pytest.mark.parametrize("shape", [(), (5,), (2, 5), (2, 3, 4), (0, 3)])
def test_it_matches_a_loop_over_tokens_for_any_leading_dimensions(shape):
    layer, hidden = moe_train.MoE(6, 4, 2, 5, init_std=0.5), torch.randn(*shape, 6)
    expected = torch.zeros(hidden.shape).view(-1, 6)
    for output, token in zip(expected, hidden.view(-1, 6), strict=True):
        chances, chosen = (layer.gate.weight @ token).detach().softmax(0).topk(2)
        for chance, expert in zip(chances / chances.sum(), chosen, strict=True):
            gate, up = (layer.experts.gate_up_proj[expert] @ token).chunk(2)
            output += (chance * layer.experts.down_proj[expert] @ (silu(gate) * up)).detach()
    assert_close(layer(hidden), expected.view(hidden.shape))


@pytest.mark.parametrize(
    "settings",
    [*({"router": name} for name in ROUTERS.built_in), {"groups": {"a": 2, "b": 3}}],
    ids=str,
)
def test_every_router_starts_ready_to_learn(settings):
    torch.manual_seed(0)
    layer = moe_train.MoE(16, shared_experts=1, **settings)
    ids = torch.arange(60).view(3, 20)
    layer(torch.randn(20, 3, 16).transpose(0, 1), ids).square().sum().backward()
    assert layer.experts.down_proj.shape == (5 if "groups" in settings else 8, 16, 16)
    assert layer.experts.down_proj.std().item() == pytest.approx(0.02, rel=0.1)
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    assert layer.experts.down_proj.grad.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 9}, "choose top_k from 1 to 8"),
        ({"experts": 0}, "at least one expert"),
        ({"dense_layers": 1}, "one layer"),
        ({"routr": "hash"}, "the nearest is model.moe.router"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(moe_train.UserError, match=message):
        moe_train.MoE(7, **settings)
