"""`train_step` on a plain module."""

import math
import weakref

import pytest
import torch
from torch.nn.functional import pad

import moe_train
from moe_train.config.seams import ROUTERS
from tests.support.models import (
    ALL_LOSSES,
    NO_LOSSES,
    assert_close,
    norm,
    ragged_batch,
    split,
    step_gradients,
    tiny_model,
    weights_of,
)


def assert_same_step(actual, expected):
    assert_close(actual[1], expected[1])
    assert actual[0].loss == pytest.approx(expected[0].loss, rel=1e-6)
    assert actual[0].aux == pytest.approx(expected[0].aux, rel=1e-5)
    assert torch.equal(actual[0].routing.counts, expected[0].routing.counts)


def naive_step(model, batch):
    """Each row alone and unpadded, with the balance losses written out from their formulas."""
    logits_seen = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: logits_seen.append(out.logits))
    language, aux = 0, dict.fromkeys(ALL_LOSSES, 0)
    for ids, labels, mask in zip(*batch.values(), strict=True):
        logits_seen.clear()
        length = int(mask.sum())
        logits = model(input_ids=ids[None, :length]).logits[0]
        language += torch.nn.functional.cross_entropy(
            logits[:-1], labels[1:length], reduction="sum"
        )
        weight = length / batch["attention_mask"].sum() / len(logits_seen)
        for router_logits in logits_seen:
            mean = router_logits.softmax(1).mean(0)
            share = router_logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * length)
            aux["load"] += weight * 4 * share @ mean
            aux["z"] += weight * router_logits.exp().sum(1).log().pow(2).mean()
            aux["importance"] += weight * (mean - 0.25).pow(2).mean() / 0.25**2
            aux["entropy"] += weight * (1 + (mean * mean.log()).sum() / math.log(4))
    language = language / (batch["labels"][:, 1:] != -100).sum()
    aux["total"] = sum(ALL_LOSSES[name] * aux[name] for name in ALL_LOSSES)
    (language + aux["total"]).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return language.item(), {name: value.item() for name, value in aux.items()}, gradients


@pytest.mark.parametrize("parts", [1, 2, 4, 8])
def test_any_accumulation_of_unequal_rows_gives_the_naive_gradient(parts):
    loss, aux, expected = naive_step(tiny_model(), ragged_batch())
    result, gradients = step_gradients(
        tiny_model(), split(ragged_batch(), parts), balance=ALL_LOSSES
    )
    assert_close(gradients, expected)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    assert result.aux == pytest.approx(aux, rel=1e-5)


@pytest.mark.parametrize("name", ALL_LOSSES)
def test_a_balance_gradient_doubles_with_its_weight_and_ignores_accumulation(name):
    def router_gradient(weight, parts):
        batches, balance = split(ragged_batch(), parts), {**NO_LOSSES, name: weight}
        gradients = step_gradients(tiny_model(), batches, balance=balance)[1]
        return gradients["model.layers.0.mlp.gate.weight"]

    base = router_gradient(0, 1)
    once = router_gradient(1, 1) - base
    assert once.norm() > 0.01
    assert_close(router_gradient(1, 4) - base, once)
    assert_close(router_gradient(2, 4) - base, 2 * once)


@pytest.mark.parametrize("padding", [(0, 5, 0, 0), (3, 0, 0, 0), (0, 0, 0, 2)])
def test_extra_padding_changes_no_loss_count_or_gradient(padding):
    batch, fill = ragged_batch(), {"input_ids": 7, "labels": -100, "attention_mask": 0}
    padded = {name: pad(tensor, padding, value=fill[name]) for name, tensor in batch.items()}
    actual = step_gradients(tiny_model(), padded, balance=ALL_LOSSES)
    assert_same_step(actual, step_gradients(tiny_model(), batch, balance=ALL_LOSSES))
    assert actual[0].routing.counts.sum(1).tolist() == [2 * batch["attention_mask"].sum()] * 2


def test_a_recomputed_block_is_freed_before_the_next_is_recomputed():
    model = tiny_model("train.activation_checkpointing=true")
    queries, alive = [], []
    for block in model.model.layers:
        block.self_attn.q_proj.register_forward_hook(
            lambda _, __, output: queries.append(weakref.ref(output.untyped_storage()))
        )
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: alive.append(sum(storage() is not None for storage in queries))
    )
    step_gradients(model, [ragged_batch()])
    assert alive == [0, 0]  # in forward, and in backward


def test_activation_checkpointing_changes_no_loss_count_or_gradient():
    model, calls = tiny_model("train.activation_checkpointing=true"), []
    model.model.layers[0].mlp.gate.register_forward_hook(lambda *_: calls.append(1))
    batches = split(ragged_batch(), 2)
    actual = step_gradients(model, batches, balance=ALL_LOSSES)
    assert len(calls) == 4
    assert_same_step(actual, step_gradients(tiny_model(), batches, balance=ALL_LOSSES))


def test_two_layers_collapsed_onto_opposite_experts_score_a_load_loss_of_two():
    model = tiny_model("model.moe={experts: 2, top_k: 1}")
    model.model.embed_tokens.weight.data[:, 0] = 100  # so every token's first feature is large
    for sign, layer in zip((1, -1), model.model.layers, strict=True):
        layer.mlp.gate.weight.data[:, 0] = torch.tensor([3.0, -3.0]) * sign
    result, _ = step_gradients(model, ragged_batch())
    assert (result.routing.counts > 0).tolist() == [[True, False], [False, True]]
    assert result.aux["load"] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("router", [name for name in ROUTERS.built_in if name != "hash"])
def test_at_top_1_the_language_loss_alone_teaches_the_router(router):
    model = tiny_model(f"model.moe={{router: {router}, top_k: 1}}")
    _, gradients = step_gradients(model, ragged_batch(), balance=NO_LOSSES)
    assert all(gradients[f"model.layers.{n}.mlp.gate.weight"].norm() > 1e-3 for n in (0, 1))


def test_global_scope_takes_its_shares_from_the_previous_batch():
    model, balance = tiny_model("model.layers=1"), {"scope": "global"}
    first, _ = step_gradients(model, split(ragged_batch(0), 2), balance=balance)
    seen, batch = [], ragged_batch(1)
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, out: seen.append(out))
    second, _ = step_gradients(model, batch, balance=balance)
    share = first.routing.counts[0] / first.routing.counts.sum()
    mean = seen[0].probabilities[batch["attention_mask"].flatten().bool()].mean(0)
    assert first.aux["load"] == pytest.approx(1)
    assert second.aux["load"] == pytest.approx(4 * (share @ mean).item())


def test_the_bias_moves_once_per_step_from_the_whole_batch():
    model = tiny_model()
    result, _ = step_gradients(model, split(ragged_batch(), 4), balance={"bias_rate": 0.25})
    counts = result.routing.counts[1].float()
    expected = 0.25 * (counts.mean() - counts).sign()
    assert torch.equal(model.model.layers[1].mlp.gate.selection_bias, expected)


def test_norms_are_those_of_the_gradients_and_their_squares_add_up():
    result, gradients = step_gradients(tiny_model("model.moe.dense_layers=1"), ragged_batch())
    parts = {name: value for name, value in result.grad_norms.items() if name != "total"}
    assert list(parts) == ["embedding", "attention", "router", "experts", "mlp", "norm", "output"]
    assert math.hypot(*parts.values()) == pytest.approx(norm(gradients.values()))
    assert result.grad_norms["total"] == pytest.approx(norm(gradients.values()))
    assert parts["mlp"] == pytest.approx(norm(g for n, g in gradients.items() if "0.mlp" in n))
    third = norm(g[3] for name, g in gradients.items() if ".experts." in name)
    assert result.routing.grad_norms[0, 3].item() == pytest.approx(third)


def test_clipping_matches_torch_by_component_and_then_overall():
    model = tiny_model()
    _, raw = step_gradients(model, ragged_batch())
    for name, parameter in model.named_parameters():
        parameter.grad = raw[name].clone()
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    assert torch.nn.utils.clip_grad_norm_(experts, 0.1) > 0.1
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    thresholds = {"experts": 0.1, "router": 1e9}
    result, clipped = step_gradients(model, ragged_batch(), clip=0.5, component_clip=thresholds)
    assert_close(clipped, expected)
    assert result.grad_norms["total"] == pytest.approx(norm(raw.values()))
    assert result.clipped_norms["total"] == pytest.approx(0.5, rel=1e-5)
    experts_norm = norm(g for name, g in clipped.items() if ".experts." in name)
    assert result.clipped_norms["experts"] == pytest.approx(experts_norm)


def test_a_non_finite_step_changes_nothing():
    model = tiny_model()
    before, optimizer = weights_of(model), torch.optim.AdamW(model.parameters())
    hook = model.lm_head.weight.register_hook(lambda gradient: gradient * math.nan)
    result = moe_train.train_step(model, ragged_batch(), optimizer, balance={"bias_rate": 1})
    assert not result.applied
    assert_close(weights_of(model), before, 0)
    assert not optimizer.state
    assert not model.model.layers[0].mlp.gate.selection_bias.any()
    hook.remove()
    assert moe_train.train_step(model, ragged_batch(), optimizer).applied


def test_a_batch_with_no_labels_gives_a_finite_step():
    batch = ragged_batch()
    batch["labels"].fill_(-100)
    result, gradients = step_gradients(tiny_model(), batch, balance=NO_LOSSES)
    assert (result.applied, result.loss, norm(gradients.values())) == (True, 0, 0)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.005)])
def test_mixed_precision_gives_the_fp32_gradient_within_its_rounding(precision, tolerance):
    overrides = "model.moe.top_k=4", "train.activation_checkpointing=true"  # no route can flip
    exact, expected = step_gradients(tiny_model(*overrides), ragged_batch(), clip=0.5)
    scale = moe_train.LossScale(1024) if precision == "fp16" else None
    result, gradients = step_gradients(
        tiny_model(*overrides), ragged_batch(), clip=0.5, precision=precision, loss_scale=scale
    )
    error = norm(gradients[name] - expected[name] for name in expected) / 0.5
    assert 1e-5 < error < tolerance
    assert result.grad_norms == pytest.approx(exact.grad_norms, rel=tolerance)


def test_the_loss_scale_halves_on_overflow_and_grows_back():
    model, scale, history = tiny_model(), moe_train.LossScale(2.0**24, growth_interval=2), []
    for _ in range(14):
        result, _ = step_gradients(model, ragged_batch(), precision="fp16", loss_scale=scale)
        history.append((result.applied, math.log2(scale.scale)))
    good = [applied for applied, _ in history].index(True)
    assert good > 0
    assert history[:good] == [(False, 23 - step) for step in range(good)]
    assert history[good : good + 3] == [(True, 24 - good), (True, 25 - good), (False, 24 - good)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "loss_scale"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"balance": {"laod": 1}}, "the nearest is balance.load"),
        ({"component_clip": {"gate": 1}}, "'router'"),
        ({"optimizer": None}, "needs an optimizer"),
        ({"batches": []}, "at least one micro-batch"),
    ],
)
def test_a_wrong_argument_is_refused(options, message):
    model = tiny_model()
    arguments = {"batches": ragged_batch(), "optimizer": torch.optim.SGD(model.parameters())}
    with pytest.raises(ValueError, match=message):
        moe_train.train_step(model, **{**arguments, **options})
