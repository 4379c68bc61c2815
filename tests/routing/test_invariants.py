"""What holds for every kind of routing, at the start and after training."""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import silu

import moe_train
from moe_train.config.seams import ROUTERS
from moe_train.data.packing import as_batch
from moe_train.models.moe.routed_layer import moe_layers, routing_context
from moe_train.models.readout import hidden_states
from tests.support.models import (
    ALL_LOSSES,
    NO_LOSSES,
    VOCABULARY,
    assert_close,
    ragged_batch,
    split,
    step_gradients,
    tiny_model,
)
from tests.support.routing import KINDS, tokens_of


def after(steps, *overrides):
    model = tiny_model(*overrides)
    model.load_state_dict(_state_after(steps, *overrides))
    return model


@functools.cache
def _state_after(steps, *overrides):
    model = tiny_model(*overrides)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        moe_train.train_step(model, ragged_batch(step), optimizer, balance={"bias_rate": 0.01})
    return model.state_dict()


@pytest.fixture(params=[0, 12], ids=["new", "trained"])
def steps(request):
    return request.param


@pytest.fixture(params=KINDS)
def model(request, steps):
    return after(steps, *KINDS[request.param])


def as_in_a_step(model, ids, positions=None):
    """The logits, and each decision's experts by token, with noise and capacity in force."""
    batch = as_batch(
        {"input_ids": ids} | ({} if positions is None else {"position_ids": positions})
    )
    with routing_context(moe_layers(model), batch, torch.tensor(0)) as contexts:
        logits = model.lm_head(hidden_states(model, batch))
    routes = {
        (layer, call, row, column): sorted(taken)
        for layer, context in enumerate(contexts)
        for call, (tokens, _, indices) in context.decisions.items()
        for row, column, taken in zip(*(x.tolist() for x in (*tokens[3:5], indices)), strict=True)
    }
    return logits, routes


@pytest.mark.parametrize("training", [True, False])
def test_later_tokens_and_other_rows_change_no_earlier_logit_or_route(model, training):
    ids = ragged_batch()["input_ids"]
    edited = (ids + 1) % VOCABULARY
    edited[3, :6] = ids[3, :6]
    (first, before), (second, now) = (as_in_a_step(model.train(training), x) for x in (ids, edited))
    assert_close(second[3, :6], first[3, :6])
    early = [
        {k: v for k, v in routes.items() if k[2] == 3 and k[3] < 6} for routes in (before, now)
    ]
    assert early[0] == early[1] != {}
    assert not torch.allclose(second[3, 6:], first[3, 6:])


def test_editing_a_packed_document_leaves_its_neighbour_alone(model):
    ids, positions = ragged_batch()["input_ids"], torch.arange(6).repeat(8, 2)
    edited = torch.cat([ids[:, :1].expand(-1, 6), ids[:, 6:]], 1)
    first, second = (as_in_a_step(model, x, positions)[0] for x in (ids, edited))
    assert_close(second[:, 6:], first[:, 6:])


def test_the_language_loss_alone_teaches_every_learned_router(model):
    step_gradients(model, ragged_batch())  # past any warm-up
    for name, weight in model.named_buffers():
        if name.endswith("l1_weight"):
            weight.zero_()
    result, gradients = step_gradients(model, ragged_batch(), balance={**NO_LOSSES, "paths": 0})
    assert result.aux["total"] == 0
    routers = [(name, m) for name, m in model.named_modules() if isinstance(m, moe_train.Router)]
    # A softmax over one expert is constant.
    learned = [name for name, r in routers if r.config.router != "hash" and r.experts > 1]
    assert len(learned) >= 2 or model.config.moe["router"] == "hash"
    assert all(gradients[f"{name}.weight"].norm() > 1e-4 for name in learned)


def test_cached_generation_gives_the_logits_of_a_full_pass(model):
    prompts = torch.tensor([[3, 1, 4], [2, 7, 1]])
    output = (
        model.double()
        .eval()
        .generate(prompts, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    )
    assert_close(
        torch.stack(output.logits, 1), model(output.sequences[:, :-1]).logits[:, 2:].float()
    )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("router", ROUTERS.built_in)
def test_one_expert_is_an_mlp_times_its_routing_weight(router, grouped, steps):
    one = "groups: {only: 1}" if grouped else "top_k: 1"
    layer = after(steps, f"model.moe={{router: {router}, experts: 1, {one}}}").model.layers[0].mlp
    hidden, [gate] = torch.linspace(-2, 2, 96).view(6, 16), layer.routers
    logit = hidden @ gate.weight.T if router != "hash" else None
    weight = {
        "sigmoid": lambda: logit.sigmoid(),
        "relu": lambda: logit.relu(),
        "expert_choice": lambda: logit.sigmoid() * (logit > gate.thresholds),
    }.get(router, lambda: 1)()
    first, second = (hidden @ layer.experts.gate_up_proj[0].T).chunk(2, -1)
    expected = weight * (silu(first) * second) @ layer.experts.down_proj[0].T
    assert expected.abs().max() > 0.1
    assert_close(layer.mix(hidden, tokens_of([range(6)])), expected)


@pytest.mark.parametrize("pinned", ["force: expert", "warmup_steps: 99"])
@pytest.mark.parametrize("router", ["softmax", "expert_choice"])
def test_the_expert_path_for_all_is_the_model_without_paths(router, pinned, steps):
    own, ids = f"model.moe.router={router}", ragged_batch()["input_ids"]
    with_paths = after(steps, own, f"model.paths={{enabled: true, {pinned}}}")
    assert_close(with_paths(input_ids=ids).logits, after(steps, own)(input_ids=ids).logits, 1e-4)
    assert_close(
        *(
            m.model.layers[0].mlp.path_router.price
            for m in (with_paths, after(0, own, "model.paths.enabled=true"))
        ),
        0,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_recomputation_and_padding_change_no_step(kind):
    def take(batches, *overrides):
        model = tiny_model(*KINDS[kind], *overrides)
        model.load_state_dict(_state_after(12, *KINDS[kind]))
        result, gradients = step_gradients(model, batches, balance=ALL_LOSSES)
        return (
            {"loss": result.loss, **result.aux},
            result.routing.counts,
            gradients,
            dict(model.named_buffers()),
        )

    batch, fill = ragged_batch(), {"input_ids": 7, "labels": -100, "attention_mask": 0}
    padded = {k: torch.nn.functional.pad(v, (0, 3, 0, 4), value=fill[k]) for k, v in batch.items()}
    assert_close(take(split(padded, 4), "train.activation_checkpointing=true"), take(batch))


@pytest.mark.parametrize("kind", ["hash", "groups", "everything"])
def test_a_saved_model_loads_through_the_auto_classes_with_its_state(kind):
    import moe_train.auto  # noqa: F401

    model, ids = after(12, *KINDS[kind]).eval(), ragged_batch()["input_ids"]
    model.save_pretrained("saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert torch.equal(loaded(input_ids=ids).logits, model(input_ids=ids).logits)


def test_a_recomputed_hash_layer_sees_the_ids_of_its_own_forward_pass():
    def gradient(*overrides):
        model = tiny_model("model.moe.router=hash", *overrides)
        batches = (ragged_batch(seed)["input_ids"] for seed in (0, 1))
        sum(model(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches).backward()
        return model.model.layers[0].mlp.experts.down_proj.grad

    assert_close(gradient("train.activation_checkpointing=true"), gradient())
    with pytest.raises(ValueError, match="needs input_ids"):
        tiny_model("model.moe.router=hash")(inputs_embeds=torch.zeros(1, 2, 16))
