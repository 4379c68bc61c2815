"""A batch's routes decide which experts its tokens take, and the routers still weigh them."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from moe_train.config.seams import ROUTERS
from moe_train.data.packing import as_batch
from moe_train.errors import UserError
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.moe.routed_layer import moe_layers, routing_context, without_replay
from moe_train.models.readout import target_loss
from moe_train.models.route_reader import RouteReader
from moe_train.routing.router import Router
from tests.support.families import saved, stock
from tests.support.models import tiny_model
from tests.support.prompts_in_common import assert_same, with_gradients

BATCH = as_batch({"input_ids": (torch.arange(36) * 7 % 50).view(3, 12)})
OURS = {
    **{name: (f"model.moe.router={name}",) for name in ROUTERS.built_in},
    "groups": (
        "model.moe.groups={a: {experts: 3}, b: {experts: 4, top_k: 1}}",
        "model.moe.experts=7",
    ),
    "paths": ("model.paths.enabled=true",),
}
FAMILIES = "qwen3_moe", "gpt_oss", "deepseek_v3", "granitemoe"


def model_of(name):
    torch.manual_seed(0)
    if name in OURS:
        return tiny_model(*OURS[name]).eval()
    model = stock(saved(name))
    adopt_layers(model)
    return model


def results_with(model, routes, batch=BATCH):
    """The loss with its gradients, and the routes [R, L, M, K] that were taken."""
    batch = batch._replace(routes=routes)
    with routing_context(moe_layers(model), batch):
        loss, choices = RouteReader(model).read(partial(target_loss, model, batch))
        results = with_gradients(model, loss / batch.valid.sum())
    return results, choices.indices.unflatten(0, batch.valid.shape)


@pytest.mark.parametrize("name", [*OURS, *FAMILIES])
def test_a_models_own_routes_change_nothing(name):
    model = model_of(name)
    expected, routes = results_with(model, None)
    assert_same(results_with(model, routes), (expected, routes))


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", ["softmax", "sigmoid", "top_p", "groups", *FAMILIES])
def test_other_tokens_routes_are_taken_and_the_routers_learn(name, is_checkpointed):
    model = model_of(name)
    _, own = results_with(model, None)
    given = own.roll(1, 1)
    assert not given.sort().values.equal(own.sort().values)
    expected, _ = results_with(model, given)
    if is_checkpointed:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    results, taken = results_with(model, given)
    assert taken.sort().values.equal(given.sort().values)
    assert_same(results, expected)
    of_routers = [x for key, x in results.items() if "router" in key or ".mlp.gate" in key]
    assert min(x.norm() for x in of_routers) > 0


def test_the_gradients_are_those_of_a_router_that_is_written_to_take_given_experts():
    torch.manual_seed(0)
    routes = torch.rand(3, 12, 2, 4).argsort()[..., :2]
    plain = stock(saved("mixtral"))

    def gate(router, given, hidden):
        logits = hidden.flatten(0, -2) @ router.weight.T
        return logits, logits.gather(1, given).softmax(1), given

    for block, given in zip(plain.model.layers, routes.flatten(0, 1).unbind(1), strict=True):
        block.mlp.gate.forward = partial(gate, block.mlp.gate, given)
    logits = plain(input_ids=BATCH.input_ids).logits.flatten(0, 1)
    loss = cross_entropy(logits, BATCH.targets.flatten(), reduction="sum") / BATCH.valid.sum()
    assert_same(results_with(model_of("mixtral"), routes)[0], with_gradients(plain, loss))


def test_a_reference_pass_chooses_for_itself():
    model = model_of("qwen3_moe")
    expected, own = results_with(model, None)
    batch = BATCH._replace(routes=own.roll(1, 1))
    with routing_context(moe_layers(model), batch), without_replay(model):
        assert_same(target_loss(model, batch) / batch.valid.sum(), expected["loss"])


def test_a_router_whose_choice_cannot_be_reached_is_refused():
    model = tiny_model()
    _, routes = results_with(model, None)
    router = moe_layers(model)[0].routers[0]
    own = {"forward": lambda *args, **kwargs: Router.forward(*args, **kwargs)}
    router.__class__ = type("Mine", (type(router),), own)
    with pytest.raises(UserError, match=r"Mine has a forward of its own.*objective\.replay=false"):
        results_with(model, routes)
