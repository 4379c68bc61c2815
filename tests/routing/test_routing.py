import math

import pytest
import torch

from moe_train.config.model import MoEConfig
from moe_train.records import RoutingRecord
from moe_train.routing.balance import balance_sums
from moe_train.routing.controllers import update_controllers
from moe_train.routing.routers import ROUTERS


def identity_router(name, **config):
    """Its logits are its input."""
    router = ROUTERS[name](3, MoEConfig(experts=3, **config))
    router.weight.data = torch.eye(3)
    return router


def test_softmax_weights_are_the_top_probabilities_renormalised():
    hidden = torch.tensor([[0.1, 0.6, 0.3]]).log()
    record = identity_router("softmax")(hidden)
    assert record.indices.tolist() == [[1, 2]]
    assert record.weights[0].tolist() == pytest.approx([2 / 3, 1 / 3])
    raw = identity_router("softmax", normalize=False)(hidden)
    assert raw.weights[0].tolist() == pytest.approx([0.6, 0.3])
    assert identity_router("softmax", top_k=1)(hidden).weights.item() == pytest.approx(0.6)


def test_the_bias_chooses_experts_but_does_not_weight_them():
    router = identity_router("sigmoid", scale=2.5)
    router.selection_bias[0] = 0.7
    record = router(torch.tensor([[0.2, 0.8, 0.5]]).logit())
    assert record.indices.tolist() == [[0, 1]]
    assert record.weights[0].tolist() == pytest.approx([2.5 * 0.2, 2.5 * 0.8])
    assert record.probabilities[0].tolist() == pytest.approx([0.2 / 1.5, 0.8 / 1.5, 0.5 / 1.5])


@pytest.mark.parametrize("name", ROUTERS)
def test_routers_compute_in_fp32_and_survive_extreme_logits(name):
    hidden = torch.tensor([[1.0, 1.001, 0.0], [-200.0, -300.0, -400.0]], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        record = identity_router(name, top_k=2)(hidden)
    assert torch.equal(record.logits, hidden)
    (balance_sums(record, torch.ones(2, 1).bool()).sum() + record.weights.sum()).backward()
    assert hidden.grad.isfinite().all()


def test_the_balance_losses_match_a_hand_calculation():
    probabilities = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.0, 1.0]])
    logits = probabilities.clamp_min(1e-9).log() + torch.tensor([[1.0], [2.0], [3.0], [50.0]])
    record = RoutingRecord(torch.tensor([[0], [0], [1], [2]]), None, logits, probabilities)
    valid = torch.tensor([[True, True], [True, False]])

    def entropy_gap(p):
        return 1 + (p * math.log2(p) + (1 - p) * math.log2(1 - p))

    # Row 0 has two tokens, f = (1, 0) and P = (.8, .2). Row 1 has one, f = (0, 1), P = (.4, .6).
    expected = [
        2 * (2 * 0.8) + 2 * 0.6,
        1 + 4 + 9,
        2 * (0.09 / 0.25) + 0.01 / 0.25,
        2 * entropy_gap(0.8) + entropy_gap(0.4),
    ]
    assert balance_sums(record, valid).tolist() == pytest.approx(expected, rel=1e-5)
    expected[0] = 2 * 2 * (0.25 * 0.8 + 0.75 * 0.2) + 2 * (0.25 * 0.4 + 0.75 * 0.6)
    with_global_share = balance_sums(record, valid, torch.tensor([0.25, 0.75]))
    assert with_global_share.tolist() == pytest.approx(expected, rel=1e-5)


def test_the_bias_moves_against_the_load_and_the_share_is_remembered():
    router = identity_router("sigmoid")
    update_controllers(router, torch.tensor([1, 4, 7]), bias_rate=0.5)
    assert router.selection_bias.tolist() == [0.5, 0, -0.5]
    assert router.previous_share.tolist() == pytest.approx([1 / 12, 4 / 12, 7 / 12])


def test_a_hundred_small_bias_updates_add_up_in_a_bf16_model():
    router = identity_router("sigmoid")
    router.selection_bias.fill_(1.0)
    router.to(torch.bfloat16)
    assert router.weight.dtype == torch.bfloat16
    for _ in range(100):
        update_controllers(router, torch.tensor([0, 5, 5]), bias_rate=0.001)
    assert router.selection_bias.tolist() == pytest.approx([1.1, 0.9, 0.9], abs=1e-5)
