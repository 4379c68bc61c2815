from itertools import pairwise

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import modeling_flash_attention_utils as flash_utils

import moe_train
from moe_train.config.seams import ROUTERS
from moe_train.data.packing import as_batch
from moe_train.models.builder import backbone_config, empty_model
from moe_train.models.components import dissect
from moe_train.models.counts import count_parameters
from moe_train.models.initial_weights import fill_randomly
from moe_train.models.readout import hidden_states
from moe_train.records import Shard
from tests.support.models import (
    NO_LOSSES,
    VOCABULARY,
    assert_close,
    ragged_batch,
    step_gradients,
    tiny_model,
    weights_of,
)

BACKBONE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def assert_matches_stock(ours, stock, rename=lambda name: name):
    """In logits, loss and every gradient of the language-model loss."""
    state = {rename(k): v for k, v in ours.state_dict().items()}
    stock.load_state_dict({name: state[name] for name in stock.state_dict()})
    batch = ragged_batch()
    expected = stock(**batch)
    expected.loss.backward()
    logits = ours(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    result, gradients = step_gradients(ours, batch, balance=NO_LOSSES)
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=1e-5)
    assert result.loss == pytest.approx(expected.loss.item(), abs=1e-5)
    assert_close(gradients, {name: p.grad for name, p in stock.named_parameters()})


@pytest.mark.parametrize(("top_k", "dense_layers", "tied"), [(2, 0, False), (1, 1, True)])
def test_softmax_routing_is_transformers_qwen3_moe(top_k, dense_layers, tied):
    ours = tiny_model(
        f"model.moe={{top_k: {top_k}, dense_layers: {dense_layers}}}",
        f"model.tie_embeddings={tied}",
    )
    config = transformers.Qwen3MoeConfig(
        **BACKBONE,
        intermediate_size=11 * top_k,
        moe_intermediate_size=11,
        num_experts=4,
        num_experts_per_tok=top_k,
        norm_topk_prob=top_k > 1,
        mlp_only_layers=list(range(dense_layers)),
        tie_word_embeddings=tied,
        experts_implementation="eager",
    )
    assert_matches_stock(ours, transformers.Qwen3MoeForCausalLM(config))


def test_sigmoid_routing_with_bias_and_shared_experts_is_transformers_glm4_moe():
    ours = tiny_model("model.moe={router: sigmoid, shared_experts: 2, scale: 1.5}")
    for layer in ours.model.layers:
        layer.mlp.gate.selection_bias += torch.tensor([0.2, -0.1, 0.0, 0.1])
    config = transformers.Glm4MoeConfig(
        **BACKBONE,
        moe_intermediate_size=11,
        n_routed_experts=4,
        n_shared_experts=2,
        num_experts_per_tok=2,
        routed_scaling_factor=1.5,
        first_k_dense_replace=0,
        use_qk_norm=True,
        partial_rotary_factor=1.0,
        rms_norm_eps=1e-6,
        experts_implementation="eager",
    )
    stock = transformers.Glm4MoeForCausalLM(config)
    assert_matches_stock(ours, stock, lambda n: n.replace("selection", "e_score_correction"))


def test_no_experts_is_transformers_dense_qwen3():
    stock = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**BACKBONE, intermediate_size=22)
    )
    assert_matches_stock(tiny_model("model.moe.experts=0"), stock)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("router", ROUTERS.built_in)
def test_a_packed_document_computes_as_it_would_alone(router, attention):
    model = tiny_model(f"model.moe.router={router}", f"model.attention={attention}")
    first, second = torch.tensor([[3, 1, 4, 1]]), torch.tensor([[5, 9, 2]])
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2]])
    for neighbour in (first, first + 7):
        packed = as_batch(
            {"input_ids": torch.cat([neighbour, second], 1), "position_ids": positions}
        )
        logits = model.lm_head(hidden_states(model, packed))
        assert_close(logits[:, 4:], model(input_ids=second).logits)


def test_flash_attention_is_told_of_every_document_in_every_row(monkeypatch):
    """With a stand-in for its variable-length kernel, which needs a GPU."""

    def variable_length(q, k, v, cu_seqlens_q, **_):
        spans = [slice(*bounds) for bounds in pairwise(cu_seqlens_q.tolist())]
        heads_first = ([x[span].transpose(0, 1) for x in (q, k, v)] for span in spans)
        parts = [sdpa(*document, is_causal=True, enable_gqa=True) for document in heads_first]
        return torch.cat(parts, 1).transpose(0, 1).contiguous()

    kernels = (None, variable_length, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr(flash_utils, "lazy_import_flash_attention", lambda *_, **__: kernels)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4]])
    batch = as_batch({"input_ids": torch.arange(14).view(2, 7), "position_ids": positions})
    model = tiny_model()
    expected = hidden_states(model, batch)
    model.config._attn_implementation = "flash_attention_2"
    assert_close(hidden_states(model, batch), expected)


def test_components_follow_the_owning_module_not_the_name():
    model = tiny_model("model.moe={dense_layers: 1, shared_experts: 1}")
    model.router_like = torch.nn.Linear(1, 1)
    expected = {
        "model.embed_tokens.weight": "embedding",
        "model.layers.0.self_attn.q_proj.weight": "attention",
        "model.layers.0.self_attn.q_norm.weight": "norm",
        "model.layers.0.mlp.gate_proj.weight": "mlp",
        "model.layers.1.mlp.gate.weight": "router",
        "model.layers.1.mlp.experts.gate_up_proj": "experts",
        "model.layers.1.mlp.shared_experts.gate_proj.weight": "experts",
        "lm_head.weight": "output",
        "router_like.weight": "other",
    }
    assert dissect(model).components.items() >= expected.items()


def test_parameter_counts_match_a_hand_count():
    attention, norms, router, expert = 2 * 16 * 16 + 2 * 16 * 8, 2 * 16 + 2 * 8, 4 * 16, 3 * 16 * 11
    common = 2 * VOCABULARY * 16 + 16 + 2 * (attention + norms + router)
    assert count_parameters(tiny_model()) == (common + 2 * 4 * expert, common + 2 * 2 * expert)


def test_the_largest_preset_has_about_1b_active_of_7b():
    config = moe_train.load_config("large")
    total, active = count_parameters(empty_model(backbone_config(config, config.data.vocab_size)))
    assert (round(total / 1e9), round(active / 1e9)) == (7, 1)


def test_initial_weights_depend_on_the_seed_alone():
    first = weights_of(tiny_model())
    torch.manual_seed(123)
    assert_close(weights_of(tiny_model()), first, 0)
    name = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(weights_of(tiny_model("run.seed=1"))[name], first[name])
    assert not torch.equal(first[name][0], first[name][1])
    assert first[name].std().item() == pytest.approx(0.2, rel=0.1)


def test_any_part_of_a_tensor_initialises_as_it_does_in_the_whole():
    whole, part = torch.empty(700_000), torch.empty(300_001)
    shards = [Shard("w", (700, 1000), 0, whole), Shard("w", (700, 1000), 260_000, part)]
    for shard in shards:
        fill_randomly(shard, seed=0, std=1)
    assert torch.equal(part, whole[260_000:560_001])


def test_a_saved_model_loads_through_the_auto_classes():
    import moe_train.auto  # noqa: F401

    model = tiny_model("model.moe={router: sigmoid, shared_experts: 1, dense_layers: 1}")
    model.model.layers[1].mlp.gate.selection_bias[2] = 0.4
    model.save_pretrained("saved")
    ids = ragged_batch()["input_ids"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert torch.equal(loaded(input_ids=ids).logits, model(input_ids=ids).logits)


def test_it_gives_hidden_states_and_attention_weights_when_asked():
    model, ids = tiny_model("model.attention=eager"), ragged_batch()["input_ids"]
    output = model(input_ids=ids, output_hidden_states=True, output_attentions=True)
    assert [len(output.hidden_states), len(output.attentions)] == [3, 2]
    assert_close(model.lm_head(output.hidden_states[-1]), output.logits)
