"""`moe_train.routes` gives what the experts were really handed."""

import pytest
import torch
from torch.nn.functional import silu

import moe_train
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.route_reader import RouteReader
from tests.support.families import saved, stock
from tests.support.models import VOCABULARY, assert_close, tiny_model
from tests.support.routing import KINDS

IDS = torch.arange(24) * 7 % VOCABULARY


def inputs_and_outputs(module, model, ids):
    """The first argument and the result of a module's first call."""
    calls = []
    with module.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        model(input_ids=ids[None], use_cache=False)
    return calls[0]


def mixed(experts, hidden, indices, weights):
    """The weighted sum of each token's experts, one slot at a time."""
    output = torch.zeros_like(hidden)
    for token, slot in (indices >= 0).nonzero():
        expert = indices[token, slot]
        gate, up = (experts.gate_up_proj[expert] @ hidden[token]).chunk(2)
        output[token] += weights[token, slot] * (experts.down_proj[expert] @ (silu(gate) * up))
    return output


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_routes_account_for_what_a_layer_adds(kind):
    model = tiny_model(*KINDS[kind], "model.moe.shared_experts=0").eval()
    layer = moe_layers(model)[1]
    if layer.path_router:
        layer.path_router.steps += 1  # past any warm-up
        layer.path_router.price.zero_()
        layer.path_router.bias.zero_()  # so that the dear paths are taken too
        layer.standard.down_proj.zero_()
    routes = moe_train.routes(model, IDS)
    assert routes.layers == [0, 1]
    assert routes.input_ids.equal(IDS)
    assert not routes.weights[routes.indices == -1].any()

    [stream], [added] = inputs_and_outputs(layer, model, IDS)
    norm = model.model.layers[1].post_attention_layernorm
    passes = 4 if layer.path_router else 1
    by_pass = routes.indices[:, 1].chunk(passes, 1), routes.weights[:, 1].chunk(passes, 1)
    total = torch.zeros_like(stream)
    for indices, weights in zip(*by_pass, strict=True):
        assert (indices >= 0).any()
        total += mixed(layer.experts, norm(stream + total), indices, weights)
    assert_close(total, added, 1e-4)


def test_the_number_of_slots_does_not_depend_on_the_paths_taken():
    model = tiny_model(*KINDS["paths"]).eval()
    for layer in moe_layers(model):
        layer.path_router.price.fill_(1000)
    routes = moe_train.routes(model, IDS)
    assert routes.indices.equal(torch.full((24, 2, 4 * 2), -1))


@pytest.mark.parametrize("kind", ["hash", "paths"])
@torch.no_grad()
def test_a_batchs_routes_are_its_sequences_in_order(kind):
    model = tiny_model(*KINDS[kind]).eval()
    rows = IDS.view(3, 8)
    _, choices = RouteReader(model).read(lambda: model(input_ids=rows))
    assert choices.indices.equal(torch.cat([moe_train.routes(model, row).indices for row in rows]))


@torch.no_grad()
def test_a_layer_with_fewer_slots_ends_in_empty_ones():
    model = stock(saved("mixtral"))
    model.model.layers[1].mlp.gate.top_k = 3
    indices = moe_train.routes(model, IDS).indices
    assert (indices < 0).sum(0).tolist() == [[0, 0, 24], [0, 0, 0]]


def test_the_fast_presets_routes_are_not_its_largest_logits(quick):
    run = moe_train.train("fast", *quick, "size=null", "model.moe.experts=16", "model.moe.top_k=4")
    model = moe_train.load_model(run.dir)
    routes = moe_train.routes(model, "The heron mends a net by the river.")
    assert routes.input_ids[0] == moe_train.load_tokenizer(run.dir).bos_token_id

    router = moe_layers(model)[0].gate
    hidden, _ = inputs_and_outputs(router, model, routes.input_ids)
    logits = hidden @ router.weight.T
    chosen = routes.indices[:, 0].sort().values
    assert chosen.equal((logits.sigmoid() + router.selection_bias).topk(4).indices.sort().values)
    by_logits = logits.topk(4).indices.sort().values
    assert (chosen != by_logits).any(1).float().mean() > 0.25


@pytest.mark.parametrize(
    ("family", "text", "cause"),
    [
        ("llama", "a", "is a dense model"),
        ("mixtral", "a" * 65, "has 65 tokens, but the model takes at most 64"),
        ("mixtral", "\ud800", "valid Unicode"),
        ("mixtral", [260], "go from 0 to 259"),
        ("mixtral", [], "one or more whole numbers"),
        ("mixtral", IDS[None], "takes one text"),
        ("mixtral", ["a", "b"], "text must be a string or"),
    ],
    ids=range(7),
)
def test_what_has_no_routes_is_refused(family, text, cause):
    with pytest.raises(moe_train.UserError, match=cause):
        moe_train.routes(saved(family), text)
