"""A write to an offloaded weight takes effect or raises."""

import pytest
import torch
from torch import nn

import moe_train
from moe_train.errors import UserError
from tests.support.families import logits_of, saved

STACK = "model.layers.0.mlp.experts.down_proj"


def lent_model():
    return moe_train.load_model(saved("mixtral"), offload="disk")


def in_place(module, name):
    getattr(module, name).neg_()


def through_data(module, name):
    getattr(module, name).data.neg_()


def as_new_data(module, name):
    getattr(module, name).data = -getattr(module, name).data


def as_new_parameter(module, name):
    setattr(module, name, nn.Parameter(-getattr(module, name), requires_grad=False))


def negate(model, name, write):
    path, _, attribute = name.rpartition(".")
    write(model.get_submodule(path), attribute)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *((STACK, write) for write in (in_place, through_data, as_new_data, as_new_parameter)),
        *(("lm_head.weight", write) for write in (in_place, through_data)),
    ],
)
def test_a_write_that_would_be_lost_is_refused(name, write):
    model = lent_model()
    negate(model, name, write)
    with pytest.raises(UserError, match=f"has written to {name}"):
        logits_of(model)


@pytest.mark.parametrize("write", [as_new_data, as_new_parameter])
def test_a_matrix_that_is_given_memory_of_its_own_keeps_the_change(write):
    model = lent_model()
    before = logits_of(model)
    negate(model, "lm_head.weight", write)
    torch.testing.assert_close(logits_of(model), -before)


def test_reading_and_casting_are_no_writes():
    model = moe_train.load_model(saved("mixtral", torch.bfloat16), dtype="fp32", offload="disk")
    before = logits_of(model)
    sum(parameter.data.sum() for parameter in model.parameters())
    assert logits_of(model.to("cpu")).equal(before)
    torch.testing.assert_close(logits_of(model.float()), before)


def test_a_model_can_be_lent_in_inference_mode():
    with torch.inference_mode():
        logits = logits_of(lent_model())
    assert logits.equal(logits_of(lent_model()))
