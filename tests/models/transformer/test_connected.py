import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import moe_train
from moe_train.analysis.report.connections import layer_weights
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.config.run_folder import RunFolder
from tests.support.families import assert_same_logits
from tests.support.models import assert_close, ragged_batch, step_gradients, tiny_model

SIZES = "model={layers: 3, heads: 4, kv_heads: 2}"
FORMS = [(mixing, experts) for mixing in ("head", "stream") for experts in (0, 4)]


def connected(mixing, experts=0, *overrides):
    own = f"model.connections={{kind: layers, mixing: {mixing}}}", f"model.moe.experts={experts}"
    return tiny_model(SIZES, *own, *overrides)


def stirred(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "mixer" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(("mixing", "experts"), FORMS)
def test_it_starts_as_the_plain_model_and_the_loss_reaches_the_mixers(mixing, experts):
    plain, expected = step_gradients(
        tiny_model(SIZES, f"model.moe.experts={experts}"), ragged_batch()
    )
    result, gradients = step_gradients(connected(mixing, experts), ragged_batch())
    assert result.loss == pytest.approx(plain.loss, abs=1e-6)
    assert_close({name: gradients[name] for name in expected}, expected, 1e-4)
    assert gradients["model.layers.2.mixer.outer.bias"].view(-1, 3).abs().min() > 0


def naive_logits(model, ids):
    """One head and one source at a time."""
    body = model.model
    sources = [body.embed_tokens(ids)]
    rotation = body.rotary_emb(sources[0], torch.arange(ids.shape[1])[None])
    for block in body.layers:
        own, mixer, norm = block.self_attn, block.mixer, block.input_layernorm
        weights = mixer.outer(torch.nn.functional.gelu(mixer.inner(norm(sources[-1]))))
        sets = iter(weights.view(*ids.shape, -1, len(sources)).unbind(2))
        streams = []
        for project, count, width in zip(
            (own.q_proj, own.k_proj, own.v_proj), (4, 2, 2), mixer.widths, strict=False
        ):
            heads, chosen = [], [next(sets) for _ in range(width)]
            for head in range(count):
                rows = project.weight[4 * head : 4 * head + 4]
                heads.append(
                    sum(
                        chosen[head % width][..., [s]] * (norm(x) @ rows.T)
                        for s, x in enumerate(sources)
                    )
                )
            streams.append(torch.stack(heads, 1))
        queries, keys = apply_rotary_pos_emb(
            own.q_norm(streams[0]), own.k_norm(streams[1]), *rotation
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, streams[2], is_causal=True, enable_gqa=True
        )
        last = next(sets)
        stream = sum(last[..., [s]] * x for s, x in enumerate(sources)) + own.o_proj(
            mixed.transpose(1, 2).flatten(2)
        )
        sources.append(stream + block.mlp(block.post_attention_layernorm(stream)))
    return model.lm_head(body.norm(sources[-1]))


@pytest.mark.parametrize("mixing", ["head", "stream"])
def test_it_computes_what_a_loop_over_heads_and_sources_does(mixing):
    model, ids = stirred(connected(mixing)), ragged_batch()["input_ids"]
    output = model(input_ids=ids, output_hidden_states=True)
    assert_close(output.logits, naive_logits(model, ids), 1e-4)
    assert len(output.hidden_states) == 4


@pytest.mark.parametrize("mixing", ["head", "stream"])
def test_cached_generation_with_padding_gives_the_logits_of_a_full_pass(mixing):
    model, ids = stirred(connected(mixing, 4)).eval(), ragged_batch()["input_ids"][:2, :5]
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids, attention_mask=mask, use_cache=True, **options)
    full = model(input_ids=made.sequences[:1, 2:], use_cache=False).logits
    assert_close(torch.stack(made.logits, 1)[0], full[0, 2:-1], 1e-4)


def test_recomputation_changes_no_gradient():
    models = (
        stirred(connected("head", 4, f"train.activation_checkpointing={on}"))
        for on in (True, False)
    )
    assert_close(*(step_gradients(model, ragged_batch())[1] for model in models))


def test_a_trained_run_is_substituted_pictured_and_exported(quick):
    own = (
        "model.connections.kind=layers",
        "model.moe.experts=0",
        "dynamics.enabled=true",
        "optim.lr=0.02",
    )
    run = moe_train.train(None, *quick, *own, "train.steps=20").dir
    metrics = moe_train.evaluate(run, substitute=True)
    assert (
        metrics["substitute/connections/shuffle/rise"]
        > metrics["substitute/connections/token/rise"]
    )
    assert "<h2>Connections</h2>" in moe_train.report(run).read_text()
    assert moe_train.export(run, "out").needs_import == "connections between layers"
    assert_same_logits(AutoModelForCausalLM.from_pretrained("out"), moe_train.load_model(run))


def test_the_picture_of_an_untrained_model_is_the_diagonal_and_the_base_has_no_decay(quick):
    own = (
        "model.connections.kind=layers",
        "dynamics.enabled=true",
        "optim={name: sgd, lr: 1e-9, weight_decay: 1e8}",
    )
    run = moe_train.train(None, *quick, *own).dir
    saved = [Dynamics(RunFolder(run), 5)[f"probe/connections/layers/{n}"].numpy() for n in (0, 1)]
    weights = layer_weights(saved, moe_train.load_config(run / "config.yaml").model)
    expected = torch.tensor([[1, torch.nan], [0, 1]]).double().expand(4, 2, 2)
    torch.testing.assert_close(
        torch.from_numpy(weights), expected, equal_nan=True, rtol=0, atol=1e-5
    )
