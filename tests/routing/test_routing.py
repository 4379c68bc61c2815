import math

import pytest
import torch

from moe_train.config.routing import MoEConfig
from moe_train.config.seams import BALANCE_LOSSES, ROUTERS
from moe_train.records import RoutingRecord
from moe_train.routing.balance import Routing
from moe_train.routing.context import Decision
from moe_train.routing.usage import Usage, usages_of
from tests.support.routing import route, tokens_of


def counted(*counts):
    counts = torch.tensor(counts).double()
    return Usage(counts.sum(), counts, *[None] * 6, torch.empty(len(counts), 0))


def balance_sums(*arguments):
    losses = (BALANCE_LOSSES.load(name)() for name in ("load", "z", "importance", "entropy"))
    return torch.stack([loss.total(Routing(*arguments)) for loss in losses])


def identity_router(name, experts=3, **config):
    """Its logits are its input."""
    router = ROUTERS.load(name)(experts, MoEConfig(experts=experts, **config))
    router.weight.data = torch.eye(experts)
    return router


def test_softmax_weights_are_the_top_probabilities_renormalised():
    hidden = torch.tensor([[0.1, 0.6, 0.3]]).log()
    record = route(identity_router("softmax"), hidden)
    assert record.indices.tolist() == [[1, 2]]
    assert record.weights[0].tolist() == pytest.approx([2 / 3, 1 / 3])
    raw = route(identity_router("softmax", normalize=False), hidden)
    assert raw.weights[0].tolist() == pytest.approx([0.6, 0.3])
    assert route(identity_router("softmax", top_k=1), hidden).weights.item() == pytest.approx(0.6)


def test_the_bias_chooses_experts_but_does_not_weight_them():
    router = identity_router("sigmoid", scale=2.5)
    router.selection_bias[0] = 0.7
    record = route(router, torch.tensor([[0.2, 0.8, 0.5]]).logit())
    assert record.indices.tolist() == [[0, 1]]
    assert record.weights[0].tolist() == pytest.approx([2.5 * 0.2, 2.5 * 0.8])
    assert record.probabilities[0].tolist() == pytest.approx([0.2 / 1.5, 0.8 / 1.5, 0.5 / 1.5])


@pytest.mark.parametrize("name", [name for name in ROUTERS.built_in if name != "hash"])
def test_routers_compute_in_fp32_and_survive_extreme_logits(name):
    hidden = torch.tensor([[1.0, 1.001, 0.0], [-200.0, -300.0, -400.0]], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        record = route(identity_router(name, top_k=2), hidden)
    assert torch.equal(record.logits, hidden)
    decision = Decision(tokens_of([[0], [0]]), record, record.indices)
    (balance_sums(decision, torch.ones(2)).sum() + record.weights.sum()).backward()
    assert hidden.grad.isfinite().all()


def test_the_balance_losses_match_a_hand_calculation():
    probabilities = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.0, 1.0]])
    logits = probabilities.clamp_min(1e-9).log() + torch.tensor([[1.0], [2.0], [3.0], [50.0]])
    record = RoutingRecord(torch.tensor([[0], [0], [1], [2]]), None, logits, probabilities)
    valid = torch.tensor([[True, True], [True, False]])
    decision = Decision(tokens_of([[0, 1], [0, 1]], valid), record, record.indices)

    def entropy_gap(p):
        return 1 + (p * math.log2(p) + (1 - p) * math.log2(1 - p))

    # Row 0 has two tokens, f = (1, 0) and P = (.8, .2). Row 1 has one, f = (0, 1), P = (.4, .6).
    expected = [
        2 * (2 * 0.8) + 2 * 0.6,
        1 + 4 + 9,
        2 * (0.09 / 0.25) + 0.01 / 0.25,
        2 * entropy_gap(0.8) + entropy_gap(0.4),
    ]
    assert balance_sums(decision, valid.sum(1)).tolist() == pytest.approx(expected, rel=1e-5)
    expected[0] = 2 * 2 * (0.25 * 0.8 + 0.75 * 0.2) + 2 * (0.25 * 0.4 + 0.75 * 0.6)
    with_global_share = balance_sums(decision, valid.sum(1), torch.tensor([0.25, 0.75]))
    assert with_global_share.tolist() == pytest.approx(expected, rel=1e-5)


def test_the_bias_moves_against_the_load_and_the_share_is_remembered():
    router = identity_router("sigmoid")
    router.update(counted(1, 4, 7), bias_rate=0.5)
    assert router.selection_bias.tolist() == [0.5, 0, -0.5]
    assert router.previous_share.tolist() == pytest.approx([1 / 12, 4 / 12, 7 / 12])


def test_a_hundred_small_bias_updates_add_up_in_a_bf16_model():
    router = identity_router("sigmoid")
    router.selection_bias.fill_(1.0)
    router.to(torch.bfloat16)
    assert router.weight.dtype == torch.bfloat16
    for _ in range(100):
        router.update(counted(0, 5, 5), bias_rate=0.001)
    assert router.selection_bias.tolist() == pytest.approx([1.1, 0.9, 0.9], abs=1e-5)


def test_group_limited_selection_takes_the_group_with_the_best_two():
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2]])
    limited = identity_router("sigmoid", 6, selection_groups=2)
    assert route(limited, scores.logit()).indices.tolist() == [[3, 4]]
    assert route(identity_router("sigmoid", 6), scores.logit()).indices.tolist() == [[0, 3]]


def test_top_p_takes_the_fewest_experts_that_reach_p_up_to_top_k():
    probabilities = [[0.1, 0.75, 0.1, 0.05], [0.3, 0.1, 0.1, 0.5], [0.21, 0.22, 0.23, 0.34]]
    router = identity_router("top_p", 4, top_p=0.7, top_k=3)
    record = route(router, torch.tensor(probabilities).log())
    assert record.indices.tolist() == [[1, 4, 4], [3, 0, 4], [3, 2, 1]]
    expected = torch.tensor([[0.75, 0, 0], [0.5, 0.3, 0], [0.34, 0.23, 0.22]])
    torch.testing.assert_close(record.weights, expected)
    capped = identity_router("top_p", 4, top_p=0.99, top_k=2)
    assert route(capped, torch.tensor(probabilities).log()).indices[2].tolist() == [3, 2]


def test_relu_takes_every_positive_logit_as_its_weight():
    logits = torch.tensor([[0.5, -1.0, 2.0], [-1.0, -2.0, 0.0]])
    record = route(identity_router("relu"), logits)
    assert record.indices.tolist() == [[2, 0, 3], [3, 3, 3]]
    assert record.weights.tolist() == [[2, 0.5, 0], [0, 0, 0]]
    assert route(identity_router("relu", top_k=1, max_k=1), logits).indices.tolist() == [[2], [3]]


def usage_on(router, hidden):
    record, tokens = route(router, hidden), tokens_of(torch.arange(len(hidden))[None])
    [usage] = usages_of(Decision(tokens, record, record.indices))
    return Usage(*(field.double() for field in usage))


@pytest.mark.parametrize(("active", "sign"), [(3, 1), (2, 0), (1, -1), (0, -1)])
def test_the_l1_weight_pushes_the_mean_k_towards_its_target(active, sign):
    router = identity_router("relu", top_k=2)
    router.update(usage_on(router, torch.tensor([[1.0] * active + [-1.0] * (3 - active)])), 0)
    assert router.l1_weight.sign().item() == sign


def test_each_expert_choice_threshold_finds_its_own_quantile():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3000, 3, generator=generator).exp() * torch.tensor([0.01, 1, 9]) - 2
    router = identity_router("expert_choice", top_k=1)
    for _ in range(60):
        router.update(usage_on(router, logits), 0)
    record = route(router, logits)
    assert record.indices.flatten().bincount()[:3].tolist() == pytest.approx([1000] * 3, rel=0.02)
    taken = record.indices[:, 0] < 3
    expected = logits[taken].gather(1, record.indices[taken, :1]).sigmoid()
    assert torch.equal(record.weights[taken, :1], expected)


def test_hash_routes_depend_on_the_id_alone_and_spread_evenly():
    router, ids = ROUTERS.load("hash")(5, MoEConfig(experts=8, top_k=3)), torch.arange(4000)[None]
    first = router(torch.zeros(4000, 5), tokens_of(ids))
    router.update(counted(*range(8)), bias_rate=9)
    backwards = router(torch.ones(4000, 5), tokens_of(ids.flip(1)))
    assert torch.equal(first.indices, backwards.indices.flip(0))
    assert first.indices.sort().values.diff().min() > 0
    assert first.indices.flatten().bincount().tolist() == pytest.approx([1500] * 8, rel=0.07)
    assert first.weights.unique().tolist() == pytest.approx([1 / 3])


def test_noise_has_the_given_size_falls_to_nothing_and_is_for_training_only():
    router = identity_router("relu", noise=2, noise_steps=4)
    hidden, tokens = torch.full((4000, 3), 50.0), tokens_of(torch.arange(4000).view(8, -1))
    tokens, sizes = tokens._replace(first_row=torch.tensor(0)), []
    assert router.eval()(hidden, tokens).weights.std() == 0
    for _ in range(6):
        record = router.train()(hidden, tokens)
        assert torch.equal(record.logits, hidden)
        sizes.append(record.weights.std().item())
        router.update(usage_on(router, hidden), 0)
    assert sizes == pytest.approx([2, 1.5, 1, 0.5, 0, 0], rel=0.03)
