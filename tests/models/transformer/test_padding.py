"""A new model's vocabulary is padded, and nothing outside its matrices shows it."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy

import moe_train
from moe_train.models import builder
from moe_train.models.readout import Logits, target_loss
from moe_train.models.transformer.routed_lm import RoutedForCausalLM
from moe_train.records import Batch
from moe_train_kernels.cross_entropy import AddedRows, linear_cross_entropy
from tests.support.families import assert_same_logits, stock
from tests.support.layouts import assert_same_run, copy_until


def small_model(vocab_size):
    config = moe_train.load_config({"model": {"hidden_size": 16, "layers": 1, "heads": 2}})
    return moe_train.build_model(config, vocab_size)


def test_the_padding_has_no_probability_and_no_gradient():
    model = small_model(50_257)
    assert len(model.model.embed_tokens.weight) == len(model.lm_head.weight) == 50_304
    model.lm_head.weight.data[50_257:] *= 1000  # or it would matter too little to show
    ids, targets = torch.randint(50_257, (2, 2, 8), generator=torch.Generator().manual_seed(0))
    hidden = model.model(input_ids=ids).last_hidden_state
    logits = hidden @ model.lm_head.weight[:50_257].T
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    expected = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    batch = Batch(
        ids,
        targets,
        torch.arange(8).expand(2, 8),
        torch.ones(2, 8, dtype=torch.bool),
        torch.arange(2),
    )
    any_loss, _ = Logits.of(model, batch, slice(None)).loss(
        lambda chunk, tokens: cross_entropy(chunk, targets.flatten()[tokens], reduction="none")
    )
    [gradient] = torch.autograd.grad(expected, model.lm_head.weight)
    for loss in (target_loss(model, batch), any_loss):
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, model.lm_head.weight)[0], gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_chunked_loss_takes_padding_and_added_rows_together(dtype):
    torch.manual_seed(0)
    hidden, rows = (torch.randn(n, 5, dtype=dtype, requires_grad=True) for n in (9, 2))
    weight, classes = torch.randn(64, 5, dtype=dtype), torch.tensor([3, 40])
    targets = torch.tensor([3, 40, 0, -100, 7, 3, 1, 2, 39])
    ours = linear_cross_entropy(
        hidden, weight, targets, chunk_size=4, added=AddedRows(classes, rows), num_classes=41
    )
    logits = hidden @ weight.index_add(0, classes, rows)[:41].T
    expected = cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, (hidden, rows))),
        (expected, *torch.autograd.grad(expected, (hidden, rows))),
    )


def test_an_export_has_only_the_tokens(quick):
    run = moe_train.train(None, *quick, "train.steps=1").dir
    moe_train.export(run, "out")
    ours, exported = moe_train.load_model(run), stock("out")
    assert (len(ours.lm_head.weight), len(exported.lm_head.weight)) == (320, 300)
    assert_same_logits(exported, ours)


def test_a_stored_run_keeps_its_sizes_and_so_does_one_that_starts_from_it(quick, tuning):
    with patch.object(builder, "_VOCAB_MULTIPLE", 1):
        run = moe_train.train(None, *quick, "train.steps=2", "checkpoint.every=1").dir
    assert_same_run(moe_train.train(copy_until(run, 1)).dir, run)
    child = moe_train.train(None, *tuning, f"run.init_from={run}", "train.steps=1").dir
    assert len(moe_train.load_model(child).lm_head.weight) == 300


@pytest.mark.parametrize("size", [310, 320, 330])
def test_a_model_that_transformers_has_resized_loads_again(size):
    model = small_model(300).eval()
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained("resized")
    loaded = RoutedForCausalLM.from_pretrained("resized")
    assert loaded(input_ids=torch.tensor([[size - 1]])).logits.shape == (1, 1, size)
    assert_same_logits(loaded, model)
