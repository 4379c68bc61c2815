"""A token that several documents share is computed once, and no result changes."""

import logging
import random
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe_train.config.routing import BalanceConfig
from moe_train.config.seams import ROUTERS
from moe_train.flat_vectors import flattened
from moe_train.models.attention import NATIVE, use_attention
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.recomputed_attention import recompute_attention
from moe_train.models.moe.auxiliary import Balancer
from moe_train.models.moe.routed_layer import moe_layers, recording, routing_context
from moe_train.models.readout import Logits, hidden_states, target_loss, whole_logits
from moe_train.models.shared_attention import repeated
from moe_train.models.shared_prefixes import find_sharing, share_prefixes, why_unshared
from moe_train.routing.router import Router
from tests.families import tiny
from tests.models.test_attention import SLIDING
from tests.models.test_attention import tiny as tiny_causal_lm
from tests.support import families
from tests.support.layouts import sampled
from tests.support.models import ALL_LOSSES, tiny_model
from tests.support.prompts_in_common import (
    DISTINCT,
    PROMPT,
    assert_same,
    packed,
    results_of_each_alone,
    results_on,
    with_gradients,
)

SHARING = "gpt_oss", "gemma4", "deepseek_v3", "qwen3_moe", "mimo_v2_flash", "jetmoe"
CAUSAL_SAMPLE = "qwen2_moe", "gemma2", "dory"  # the last has a head that scales its logits


def family(name):
    model = families.stock(families.saved(name)).train()
    adopt_layers(model)
    return model


def embedded_by(model):
    """A list that gets the number of tokens in each of the model's passes."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    return counts


def assert_shares(model, batch=None):
    batch = packed() if batch is None else batch
    expected = results_of_each_alone(model, batch)
    marked, counts = share_prefixes(model, batch), embedded_by(model)
    assert_same(results_on(model, marked), expected)
    assert counts == [len(find_sharing(batch).places)]


def test_the_distinct_tokens_are_counted_as_by_hand():
    assert len(find_sharing(packed()).places) == DISTINCT


DOCUMENT = st.lists(st.integers(1, 2), min_size=1, max_size=5)


@given(st.lists(st.lists(DOCUMENT, max_size=4), min_size=1, max_size=4).filter(any))
def test_a_token_is_new_unless_the_document_before_has_it_and_all_before_it(rows):
    batch = packed(rows, 20)
    documents = [document for row in rows for document in row]
    new = [
        document[:end]
        for before, document in zip([[], *documents], documents, strict=False)
        for end in range(1, len(document) + 1)
        if before[:end] != document[:end]
    ]
    sharing = find_sharing(batch)
    ids = sharing.distinct(batch.input_ids)[0]
    assert ids.tolist() == [prefix[-1] for prefix in new]
    assert ids[sharing.sources][batch.valid.flatten()].equal(batch.input_ids[batch.valid])
    seen = [
        ids[keys[: position + 1]].tolist()
        for block in sharing.blocks
        for positions, keys in zip(block.positions, block.keys, strict=True)
        for position in positions
    ]
    assert [seen[place] for place in sharing.block_places] == new


CAUSAL_MOES = [(name,) for name in tiny.families() if name != "diffusion_gemma"]


@pytest.mark.parametrize("name", sampled(CAUSAL_MOES, [(n,) for n in SHARING]))
def test_an_moe_family_gets_the_gradients_of_each_document_alone(name):
    model = tiny.stock(name, tiny.saved(name)).train()
    if reason := why_unshared(model):
        assert name not in SHARING
        pytest.skip(reason)
    assert_shares(model)


@pytest.mark.parametrize(
    "name",
    sampled([(n,) for n in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], [(n,) for n in CAUSAL_SAMPLE]),
)
def test_so_does_any_causal_lm_that_is_let_share(name):
    torch.manual_seed(0)
    if (model := tiny_causal_lm(name, SLIDING, unsuited=why_unshared)) is None:
        assert name not in CAUSAL_SAMPLE
        pytest.skip("it cannot share, or has no tiny form")
    assert_shares(model)


def on_native(name):
    model = family(name)
    use_attention(model, NATIVE)
    return model


def recomputed():
    model = family("gpt_oss")
    recompute_attention(model)
    return model


MODELS = {
    "sdpa": lambda: family("granitemoe"),
    "native": lambda: on_native("granitemoe"),
    "native, with narrow values": lambda: on_native("deepseek_v3"),
    "native, in a window": lambda: on_native("mistral"),
    "eager, with sinks": lambda: family("gpt_oss"),
    "eager, recomputed": recomputed,
    "ours": tiny_model,
    "ours, eager": lambda: tiny_model("model.attention=eager"),
    "ours, connected": lambda: tiny_model("model.connections.kind=layers"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_attention_serves_documents_of_very_different_sizes(name):
    rng = random.Random(0)
    prompt = rng.choices(range(50), k=150)
    rows = [[prompt + rng.choices(range(50), k=size)] for size in (1, 140, 9, 3, 60)]
    batch = packed([*rows, [PROMPT, [*PROMPT, 1]]], 290)
    assert len(find_sharing(batch).blocks) > 1
    assert_shares(MODELS[name](), batch)


def step_results(model, batch):
    """The gradients of the loss with every auxiliary loss, and all that a step logs of routing."""
    layers = moe_layers(model)
    balancer = Balancer(layers, BalanceConfig(**ALL_LOSSES))
    with routing_context(layers, batch) as contexts, recording(layers) as others:
        loss = target_loss(model, batch)
        sums = balancer.sums(contexts, batch.valid.sum(1))
        results = with_gradients(model, (loss + sums.penalty) / batch.valid.sum())
    taken = [decision.taken for context in others for decision in context.decisions.values()]
    return results | {"sums": flattened(sums).detach(), "taken": taken}


ROUTED = {
    **{name: make for name, make in MODELS.items() if "window" not in name},
    **{name: lambda n=name: tiny_model(f"model.moe.router={n}") for name in ROUTERS.built_in},
    "groups": lambda: tiny_model("model.moe.groups={a: {experts: 2}, b: {experts: 2}}"),
}


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", ROUTED)
def test_auxiliary_losses_and_usage_count_every_copy(name, is_checkpointed):
    model = ROUTED[name]().train()
    expected = step_results(model, packed())
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    marked, counts = share_prefixes(model, packed()), embedded_by(model)
    assert_same(step_results(model, marked), expected)
    assert counts == [DISTINCT]


@pytest.mark.parametrize("make", [tiny_model, lambda: family("qwen3_moe")])
def test_copies_with_other_routes_are_computed_apart_and_each_takes_its_own(make):
    model, batch = make(), packed([[[*PROMPT, 1]], [[*PROMPT, 2]]], 12)
    torch.manual_seed(0)
    routes = torch.rand(1, 12, 2, 4).argsort()[..., :2].repeat(2, 1, 1, 1)
    routes[1, 7:] = (routes[1, 7:] + 1) % 4
    batch = batch._replace(routes=routes)
    marked = share_prefixes(model, batch)
    assert len(marked.sharing.places) == 12 + 5
    results = step_results(model, marked)
    assert torch.stack(results["taken"], 1).sort().values.equal(routes.flatten(0, 1).sort().values)
    assert_same(results, step_results(model, batch))


@pytest.mark.parametrize("name", ["granitemoe", "gemma2"])  # the second caps its logits
@torch.no_grad()
def test_results_come_in_the_batchs_own_layout(name):
    model, batch = family(name), packed()
    if name == "gemma2":
        model.set_attn_implementation("eager")
    tokens = torch.tensor([40, 3, 17, 72])

    def results(batch):
        chosen = Logits.of(model, batch, tokens).reader()(slice(None))
        return chosen, *(read(model, batch)[batch.valid] for read in (hidden_states, whole_logits))

    expected = results(batch)
    assert_same(results(share_prefixes(model, batch)), expected)
    assert_same(results(batch), expected)


def test_a_model_that_was_not_asked_to_share_computes_a_marked_batch_whole():
    recurrent, batch = family("lfm2"), packed([[[*PROMPT, 1]], [[*PROMPT, 2]]], 12)
    marked = share_prefixes(tiny_model(), batch)
    assert_same(results_on(recurrent, marked), results_of_each_alone(recurrent, batch))


def test_the_mark_lasts_until_a_token_is_changed_or_cut():
    batch = share_prefixes(tiny_model(), packed())
    assert batch.to(torch.device("cpu")).sharing
    assert batch._replace(targets=batch.targets + 1).sharing
    changed = (
        batch.at_positions(slice(20)),
        batch.map(lambda tensor: tensor[:2]),
        batch.map(lambda tensor: torch.cat([tensor, tensor])),
        batch._replace(input_ids=batch.input_ids.flip(1)),
        batch._replace(valid=~batch.valid),
        batch._replace(routes=torch.zeros(3, 36, 2, 2)),
        batch._replace(features={"shift": batch.input_ids}),
    )
    assert not any(each.sharing or each.to(torch.device("cpu")).sharing for each in changed)


@pytest.mark.parametrize("rows", [[[], []], [[[1, 2, 3]], [[2, 2, 3]]]])
def test_a_batch_with_nothing_to_save_is_not_marked(rows):
    assert share_prefixes(tiny_model(), packed(rows, 3)).sharing is None


def test_many_copies_gradients_add_up_beyond_16_bits():
    row = torch.ones(1, 4, dtype=torch.bfloat16, requires_grad=True)
    repeated(row, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert row.grad.tolist() == [[1024] * 4]  # one at a time in bf16, the sum would stop at 256


class ByRow(Router):
    def project(self, hidden, tokens):
        return super().project(hidden, tokens) * tokens.rows[:, None]


def with_settings(name, **settings):
    model = family(name)
    model.config.update(settings)
    return model


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
UNSHARED = {
    "each document whole": lambda: family("lfm2"),
    "capacity": lambda: tiny_model("model.moe.capacity_factor=1.0"),
    "router noise": lambda: tiny_model("model.moe.noise=0.1"),
    "model.paths": lambda: tiny_model("model.paths.enabled=true"),
    "attention_dropout": lambda: tiny_model("model.dropout=0.1"),
    "not causal": lambda: tiny_model("objective.name=masked"),
    "code of its own": lambda: tiny_model(f"model.moe.router={__name__}:ByRow"),
    "router_jitter_noise": lambda: with_settings("mixtral", router_jitter_noise=0.1),
    "RoPE": lambda: with_settings("mixtral", rope_parameters=DYNAMIC_ROPE),
    "own attention kernel": lambda: with_settings("mixtral", _attn_implementation="flex_attention"),
}


@pytest.mark.parametrize("reason", UNSHARED)
def test_a_model_that_cannot_share_says_why_once(reason, caplog):
    model, batch = UNSHARED[reason](), packed()
    with caplog.at_level(logging.INFO, "moe_train"):
        assert all(share_prefixes(model, batch) is batch for _ in range(2))
    assert len(re.findall(f"prompt again for each answer, because of .*{reason}", caplog.text)) == 1
