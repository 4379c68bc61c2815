import copy
import statistics

import pytest
import torch

import moe_train
from moe_train.config.routing import PASSES
from moe_train.models.counts import count_parameters
from tests.support.models import (
    NO_LOSSES,
    VOCABULARY,
    assert_close,
    ragged_batch,
    step_gradients,
    tiny_model,
)
from tests.support.routing import tokens_of

PATHS = "model.paths={enabled: true, budget: 1.2, noise: 0}", "model.moe.expert_size=12"


def token_by_token(block, stream):
    layer, norm, outputs, names = block.mlp, block.post_attention_layernorm, [], []
    costs = torch.tensor([0, 0.25, 1, 2, 4])
    for start in stream[0].split(1):
        logits = (norm(start) @ layer.path_router.weight.T)[0] + layer.path_router.bias
        path = int((logits - layer.path_router.price * costs).argmax())
        names.append(name := list(PASSES)[path])
        end = start + layer.standard(norm(start)) if name == "standard" else start
        for _ in range(PASSES[name]):
            end = end + layer.mix(norm(end), tokens_of([[0]]))
        probability = logits.softmax(0)[path]
        outputs.append((end - start) * (1 + probability - probability.detach()))
    return torch.cat(outputs)[None], names


def test_outputs_and_gradients_are_those_of_a_token_by_token_loop():
    block = tiny_model(*PATHS, "model.moe.shared_experts=1", "model.paths.budget=1.8").model.layers[
        0
    ]
    stream, upstream = torch.randn(2, 1, 60, 16, generator=torch.Generator().manual_seed(0))
    wanted = [
        stream.requires_grad_(),
        *block.mlp.parameters(),
        block.post_attention_layernorm.weight,
    ]
    expected, names = token_by_token(block, stream)
    assert set(names) == set(PASSES)
    actual = block.mlp(stream, block.post_attention_layernorm, tokens_of([range(60)]))
    assert_close(actual, expected, 1e-4)
    assert_close(*(torch.autograd.grad(y, wanted, upstream) for y in (actual, expected)), 1e-4)


@pytest.mark.parametrize("name", PASSES)
def test_a_forced_path_does_its_own_work_and_no_more_yet_every_weight_has_a_gradient(name):
    model, seen = tiny_model(*PATHS, "model.layers=1", f"model.paths.force={name}"), {}
    layer, batch = model.model.layers[0].mlp, ragged_batch()
    for part in ("gate", "experts", "standard"):
        getattr(layer, part).register_forward_pre_hook(
            lambda _, inputs, part=part: seen.update({part: seen.get(part, 0) + len(inputs[0])})
        )
    result, gradients = step_gradients(model, batch)
    tokens, standard = int(batch["attention_mask"].sum()), name == "standard"
    passes = PASSES[name] * tokens
    assert seen == {"gate": passes, "experts": passes, "standard": tokens * standard}
    assert (result.paths.shares[name], result.paths.cost) == (1, PASSES[name] + 0.25 * standard)
    assert not gradients["model.layers.0.mlp.path_router.weight"].any()
    assert result.applied


def test_the_reported_figures_match_a_hand_calculation():
    model = tiny_model(*PATHS, "model.layers=1", "model.paths={choices: [fast, deep], budget: 0.5}")
    router = model.model.layers[0].mlp.path_router
    router.price.fill_(0.25)  # so `deep` must lead by 0.5
    odds = torch.tensor([[1, 9.0], [3, 2], [2, 3], [4, 1]])
    router.project = lambda *_: odds.log() + 0 * (router.weight.sum() + router.bias.sum())
    result, _ = step_gradients(model, {"input_ids": torch.arange(4)[None]}, balance=NO_LOSSES)
    assert result.paths.shares == {"fast": 0.75, "deep": 0.25}
    figures = 0.5, (0.9 + 0.4 + 0.6 + 0.2) / 4, (0.9 + 0.6 + 0.6 + 0.8) / 4, 0.25
    assert result.paths[1:] == pytest.approx(figures)
    assert result.aux["paths"] == pytest.approx(1)  # the shares are the only ones with that cost
    assert result.routing.counts.sum() == 2 * 2


def test_a_row_weighs_by_its_length_in_the_balance_losses_whatever_paths_it_took():
    model = tiny_model(*PATHS, "model.layers=1", "model.paths.choices=[fast, deep]")
    layer = model.model.layers[0].mlp
    deep = torch.tensor([1, 0, 0, 0, 1, 1, 1, 1])
    layer.path_router.choose = lambda _: deep[:, None]
    layer.gate.project = lambda _, tokens: (1.0 + 2 * tokens.rows)[:, None].expand(-1, 4) - 1.386294
    layer.gate.weight.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    result = moe_train.train_step(model, {"input_ids": torch.arange(8).view(2, 4)}, optimizer)
    assert result.aux["z"] == pytest.approx((1 + 9) / 2, rel=1e-5)


@pytest.mark.parametrize("spread", [0.2, 1e-3], ids=["usual", "near-equal logits"])
@pytest.mark.parametrize("budget", [0.5, 1.25])
def test_the_price_finds_the_budget_and_holds_it_steadily(budget, spread):
    own = f"model.paths={{budget: {budget}, warmup_steps: 3}}", f"model.init_std={spread}"
    model, costs = tiny_model(*PATHS, *own, "model.layers=1"), []
    model.model.layers[0].mlp.path_router.price.add_(4 * spread)
    ids = torch.randint(VOCABULARY, (70, 16, 64), generator=torch.Generator().manual_seed(0))
    for batch in ids:
        costs.append(step_gradients(model, {"input_ids": batch})[0].paths.cost)
    assert costs[:3] == [1, 1, 1]
    assert abs(costs[3] - budget) > 0.25
    assert statistics.mean(costs[40:]) == pytest.approx(budget, abs=0.03)
    assert statistics.stdev(costs[40:]) < 0.1


def test_no_controller_moves_on_a_skipped_step():
    model = tiny_model(*PATHS, "model.moe={router: relu, noise: 1}")
    model.lm_head.weight.data[0, 0] = torch.nan
    before = copy.deepcopy(dict(model.named_buffers()))
    assert not step_gradients(model, ragged_batch())[0].applied
    assert_close(dict(model.named_buffers()), before, 0)


def test_active_parameters_follow_the_budget():
    plain, paths = (count_parameters(tiny_model(*own)) for own in (PATHS[1:], PATHS))
    expert_path, path_router = 2 * 3 * 16 * 12, 5 * 17
    assert paths.active - plain.active == 2 * (round(0.2 * expert_path) + path_router)
    assert paths.total - plain.total == 2 * (expert_path // 4 + path_router)
