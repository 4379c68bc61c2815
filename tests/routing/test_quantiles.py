import pytest
import torch

import moe_train
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.routing.quantiles import balancing_shift, margin_histogram
from tests.support.models import assert_close, ragged_batch, split, tiny_model

TOKENS, EXPERTS, TOP_K = 8192, 16, 2
EVEN = TOKENS * TOP_K / EXPERTS


def lopsided(spread=1.0):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(TOKENS, EXPERTS, generator=generator)
    return logits + spread * torch.randn(EXPERTS, generator=generator)


def counts(scores):
    return scores.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)


def shift(scores, chosen=None):
    histogram = margin_histogram(scores, TOP_K, torch.ones(len(scores), dtype=torch.bool))
    return balancing_shift(histogram, counts(scores) if chosen is None else chosen)


@pytest.mark.parametrize("scale", [1e-3, 1, 5])
def test_the_shift_is_the_sorted_margins_quantile_at_any_scale_of_scores(scale):
    scores = scale * lopsided().sigmoid()
    ranked = scores.sort(1, descending=True).values
    margins = scores - (ranked[:, [TOP_K - 1]] + ranked[:, [TOP_K]]) / 2
    exact = -margins.quantile(1 - TOP_K / EXPERTS, dim=0)
    assert (shift(scores) - (exact - exact.mean())).abs().max() < 0.06 * exact.abs().max()


@pytest.mark.parametrize("score", [torch.sigmoid, lambda logits: logits.softmax(1)])
def test_a_few_steps_balance_a_router_that_starts_with_dead_experts(score):
    scores = score(lopsided(spread=1.5))
    assert counts(scores).min() == 0
    for _ in range(12):
        scores = scores + shift(scores)
    assert (counts(scores) / EVEN - 1).abs().max() < 0.05


def test_it_balances_the_choices_that_were_made_and_not_the_plain_top_k():
    config = moe_train.load_config(None, "model.moe={selection_groups: 4, top_groups: 1}")
    router, scores = moe_train.Router(1, config.model.moe), lopsided().sigmoid()
    for _ in range(30):
        chosen = router.choose(scores).flatten().bincount(minlength=EXPERTS)
        router.selection_bias += shift(scores + router.selection_bias, chosen)
    assert (chosen / EVEN - 1).abs().max() < 0.05


def test_rounding_errors_in_few_scores_stay_small_in_the_shift():
    scores = lopsided()[:32].sigmoid()
    nudged = scores + 1e-7 * torch.randn(scores.shape, generator=torch.Generator().manual_seed(1))
    assert (shift(scores) - shift(nudged)).abs().max() < 2e-6


def test_a_router_that_saw_no_token_keeps_its_bias():
    assert not shift(torch.empty(0, EXPERTS)).any()


def biases_after(batches, **balance):
    model = tiny_model("model.moe.router=sigmoid")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    moe_train.train_step(model, batches, optimizer, balance={"bias_rule": "quantile", **balance})
    return torch.stack([layer.routers[0].selection_bias for layer in moe_layers(model)])


def test_neither_gradient_accumulation_nor_padding_changes_the_bias():
    batch = ragged_batch()
    whole, padded = biases_after(batch), batch["attention_mask"] == 0
    assert whole.abs().max() > 0.01
    assert_close(biases_after(split(batch, 4)), whole)
    assert_close(
        biases_after(batch | {"input_ids": batch["input_ids"].masked_fill(padded, 3)}), whole
    )
    assert_close(biases_after(batch, bias_rate=0.5), whole / 2)


def test_a_rate_that_was_meant_for_the_sign_rule_is_refused():
    with pytest.raises(moe_train.UserError, match=r"balance\.bias_rate is 0\.001.*fraction"):
        moe_train.load_config("small", "balance.bias_rule=quantile")
