"""The loss of multi-token prediction, against transformers' own heads."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpModel

import moe_train
from moe_train.config.loader import load_config
from moe_train.data.packing import as_batch
from moe_train.loading.materialization import materialize
from moe_train.loading.mtp_heads import WithHeads
from moe_train.loading.opening import open_run, open_source
from moe_train.models.isolation import isolated
from moe_train.models.mtp.predictions import predictions, tokens_ahead
from moe_train.objectives.multi_token import MultiToken
from tests.support.families import saved, stock
from tests.support.mtp import checkpoint, for_drafting, stock_losses

PATTERNS = {"qwen3_next": None, "deepseek_v3": "layers[.]2[.]"}


def documents():
    """Of which the first has labels only at its end, as a chat does, and one is too short."""
    draw = torch.Generator().manual_seed(0)
    all_ids = [torch.randint(250, (length,), generator=draw) for length in (11, 2, 3, 14)]
    first, *others = all_ids
    return [(first, first.where(torch.arange(11) > 6, -100)), *((ids, ids) for ids in others)]


def packed(documents):
    ids, labels = (torch.cat(field)[None] for field in zip(*documents, strict=True))
    positions = torch.cat([torch.arange(len(each)) for each, _ in documents])[None]
    return as_batch({"input_ids": ids, "labels": labels, "position_ids": positions})


@torch.no_grad()
def our_losses(source):
    model = materialize(source)
    objective = MultiToken(load_config(), model.config)
    outcomes = [objective.loss(model, x) for x in isolated(model, [packed(documents())], int)]
    return [sum(each.tallies[key] for each in outcomes) for key in ("mtp_sums", "mtp_counts")]


def assert_same_losses(source, model):
    sums, counts = our_losses(source)
    expected_sums, expected_counts = stock_losses(model, documents())
    assert counts.tolist() == expected_counts.tolist()
    torch.testing.assert_close(sums, expected_sums, rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", PATTERNS)
def test_a_checkpoints_own_head_has_the_loss_that_transformers_gives_it(family):
    folder = checkpoint(family)
    model = for_drafting(stock(folder), PATTERNS[family])
    assert_same_losses(WithHeads(open_source(folder), 1), model)


OURS = {
    "qwen3_moe": "model.moe.router=softmax",
    "glm4_moe": "model.moe={router: sigmoid, dense_layers: 1, shared_experts: 1}",
    "qwen3": "model.moe.experts=0",
}


@pytest.mark.parametrize("start", ["qwen3_next", "mixtral", "upcycled", "architecture", *OURS])
def test_two_trained_heads_have_the_same_loss_in_the_export(start, quick, tuning):
    if start in OURS:
        overrides = *quick, OURS[start], "model.init_std=0.2"
    elif start == "architecture":
        overrides = *tuning, f"model.architecture={checkpoint()}", "data.tokenizer=bytes"
    elif start == "upcycled":
        overrides = *tuning, f"model.pretrained={saved('qwen2')}", "model.moe.experts=4"
    else:  # the first has one head already
        folder = checkpoint() if start == "qwen3_next" else saved(start)
        overrides = *tuning, f"model.pretrained={folder}"
    run = moe_train.train(None, *overrides, "model.mtp=2", "train.steps=2", "optim.lr=0.02")
    exported = moe_train.export(run.dir, "out")
    model = for_drafting(stock("out"), exported.mtp_pattern)
    assert exported.mtp_heads == 2
    assert (exported.mtp_pattern is None) == (start in ("qwen3_next", "architecture"))
    assert start not in OURS or model.config.model_type == start
    assert_same_losses(open_run(run.dir).with_heads(), model)


def test_the_gradient_is_that_of_both_losses_and_the_value_that_of_the_first():
    folder = checkpoint("deepseek_v3")
    ids = torch.arange(12)[None] * 17
    theirs = for_drafting(stock(folder), PATTERNS["deepseek_v3"])
    heads = MtpModel.from_pretrained(theirs)
    output = theirs(ids, output_hidden_states=True, use_cache=False)
    main = cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="sum")
    states = output.hidden_states[-1][:, :-2]
    hidden = heads.forward_layer(0, states, torch.arange(1, 11)[None], None, ids[:, 1:-1])
    (main + 0.3 * cross_entropy(theirs.lm_head(hidden[0]), ids[0, 2:], reduction="sum")).backward()

    ours = materialize(WithHeads(open_source(folder), 1)).requires_grad_()
    objective = MultiToken(load_config(None, "model.mtp=1", "objective.mtp_weight=0.3"), None)
    loss = objective.loss(ours, as_batch({"input_ids": ids})).loss
    loss.backward()
    assert loss.item() == pytest.approx(main.item(), rel=1e-6)
    expected = dict(theirs.named_parameters())
    expected |= dict(heads.layers[0].named_parameters("mtp_heads.layers.2"))
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, expected[name].grad, rtol=1e-4, atol=1e-5)


def test_a_head_reads_and_predicts_only_tokens_of_its_own_document():
    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 0]])
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])
    batch = as_batch({"input_ids": ids, "position_ids": positions, "attention_mask": ids > 0})
    (first_ids, first_targets), (second_ids, second_targets) = tokens_ahead(batch, 2)
    assert first_ids.tolist() == [[2, 3, 4, 4, 6, 7, 7, 0]]
    assert first_targets.tolist() == [[3, 4, -100, -100, 7, -100, -100, -100]]
    assert second_ids.tolist() == [[3, 4, 4, 4, 7, 7, 7, 0]]
    assert second_targets.tolist() == [[4, -100, -100, -100, -100, -100, -100, -100]]


@torch.no_grad()
def test_no_state_of_a_head_depends_on_the_documents_beside_its_own():
    model = materialize(WithHeads(open_source(checkpoint("deepseek_v3")), 1))
    batch = packed(documents())
    is_inside = (torch.arange(30) >= 13) & (torch.arange(30) < 16)
    changed = batch._replace(input_ids=batch.input_ids.where(is_inside, batch.input_ids + 1))
    before, after = (predictions(model, each)[1].hidden[0] for each in (batch, changed))
    torch.testing.assert_close(before[is_inside], after[is_inside], rtol=0, atol=1e-6)
    assert (before - after)[~is_inside].abs().amax(1).min() > 0.01
