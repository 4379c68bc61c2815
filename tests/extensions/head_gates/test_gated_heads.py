import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import moe_train
from moe_train.cli import main
from moe_train.data.packing import as_batch, pack
from moe_train.extensions.head_gates.gates import gates_from, layer_gaps, mean_jaccard_distance
from moe_train.extensions.head_gates.settings import GATED_FAMILIES
from moe_train.loading.opening import open_run
from moe_train.objectives.factory import make_objective
from moe_train.training import run as running
from tests.support.families import assert_same_logits, gated, saved, saved_encoder, stock
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.models import assert_close
from tests.support.runs import series, status_of

NORMS = ["none", "gate_mean", "rms_post", "ln_post", "rms_pre"]
IDS = torch.arange(40).view(2, 20) * 7 % 95 + 32


def trained(tuning, family="olmo2", settings="", *overrides):
    return moe_train.train(None, *tuning, *gated(family, settings), "optim.lr=0.03", *overrides).dir


def random_gates(model):
    graph = model.model.graph
    drawn = torch.rand(2, graph.nodes, graph.nodes, generator=torch.Generator().manual_seed(0))
    return drawn * (layer_gaps(graph.nodes, graph.heads, "cpu") > 0)


@pytest.mark.parametrize("family", GATED_FAMILIES)
def test_with_every_gate_open_it_is_the_frozen_model(family, tuning):
    run = trained(tuning, family, "init_logit: 1e4, cascade: null", "train.steps=1")
    assert_same_logits(moe_train.load_model(run), stock(saved(family)), 1e-4)


def rms(x, eps):
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def naive(plain, graph, gates):
    """From the stock model's modules, a head at a time. The logits, and each head's output."""
    body = plain.model
    heads = graph.heads
    norm = graph.settings.input_norm
    after = plain.config.model_type == "olmo2"
    stream = ungated = body.embed_tokens(IDS)
    rotation, outputs = body.rotary_emb(stream, torch.arange(20)[None]), []
    for layer, block in enumerate(body.layers):
        own, inputs = block.self_attn, []
        size, group = own.head_dim, own.num_key_value_groups
        for head in range(heads):
            into, total = gates[:, :, layer * heads + head, None, None], 0
            for i, output in enumerate(outputs):
                if norm == "rms_pre":
                    output = (
                        output
                        / rms(output, 1e-6)
                        * graph.source_norms[i // heads].weight.view(heads, -1)[i % heads]
                    )
                total = total + into[:, i] * output
            if layer and norm == "gate_mean":
                total = total / into.sum(1)
            if layer and norm.endswith("post"):
                total = total - total.mean(-1, keepdim=True) * (norm == "ln_post")
                total = total / rms(total, 1e-6) * graph.sum_norm.weight + (
                    graph.sum_norm.bias if norm == "ln_post" else 0
                )
            inputs.append(ungated + total if after else block.input_layernorm(ungated + total))
        q, k, v = (
            torch.stack(
                [project(x).split(size, -1)[head // by] for head, x in enumerate(inputs)], 1
            )
            for project, by in ((own.q_proj, 1), (own.k_proj, group), (own.v_proj, group))
        )
        if after:
            q, k = (
                x
                / rms(x.transpose(1, 2).flatten(2), 1e-5)[:, None]
                * n.weight.view(-1, 1, size)[torch.arange(heads) // by]
                for x, n, by in ((q, own.q_norm, 1), (k, own.k_norm, group))
            )
        attended = torch.nn.functional.scaled_dot_product_attention(
            *apply_rotary_pos_emb(q, k, *rotation), v, is_causal=True
        )
        made = [
            attended[:, head] @ own.o_proj.weight.split(size, 1)[head].T for head in range(heads)
        ]
        bias = 0 if own.o_proj.bias is None else own.o_proj.bias
        if after:
            scale = block.post_attention_layernorm.weight / rms(sum(made) + bias, 1e-5)
            made, bias = [output * scale for output in made], bias * scale
        stream = stream + sum(made) + bias
        fed = (
            block.post_feedforward_layernorm(block.mlp(stream))
            if after
            else block.mlp(block.post_attention_layernorm(stream))
        )
        stream, ungated, outputs = stream + fed, ungated + fed + bias, outputs + made
    return plain.lm_head(body.norm(stream)), outputs


def ours(model, gates):
    outputs = []
    hooks = [
        block.register_forward_hook(lambda *call: outputs.extend(call[2][1].unbind(1)))
        for block in model.model.layers
    ]
    logits = model(input_ids=IDS, gates=gates).logits
    for hook in hooks:
        hook.remove()
    return logits, outputs


@pytest.mark.parametrize("family", ["llama_deep", "olmo2"])
@pytest.mark.parametrize("norm", NORMS)
def test_it_computes_what_a_loop_over_heads_does(family, norm, tuning):
    model = moe_train.load_model(trained(tuning, family, f"input_norm: {norm}", "train.steps=2"))
    gates = random_gates(model)
    assert_close(ours(model, gates), naive(stock(saved(family)), model.model.graph, gates), 2e-4)


@pytest.mark.parametrize(
    ("family", "changed"), [("llama_deep", [6, 8, 9, 10, 11]), ("olmo2", [*range(4, 12)])]
)
def test_closing_an_edge_changes_only_what_lies_downstream(family, changed, tuning):
    """In OLMo-2, the heads of a layer share its norms."""
    model = moe_train.load_model(trained(tuning, family, "", "train.steps=1"))
    gates = random_gates(model)
    closed = gates.clone()
    closed[0, 1, 6] = 0
    for compute in (ours, lambda _, given: naive(stock(saved(family)), model.model.graph, given)):
        pairs = list(zip(compute(model, gates)[1], compute(model, closed)[1], strict=True))
        assert [head for head, (a, b) in enumerate(pairs) if not torch.equal(a[0], b[0])] == changed
        assert all(torch.equal(a[1], b[1]) for a, b in pairs)


def test_no_scored_token_reaches_an_earlier_logit_and_a_cache_changes_nothing(tuning):
    run = trained(tuning)
    model, config = moe_train.load_model(run), moe_train.load_config(run / "config.yaml")
    targets = make_objective(config, model.config).prepare(as_batch({"input_ids": IDS})).targets
    assert targets[0, :7].tolist() == [-100] * 5 + IDS[0, 6:8].tolist()
    logits = model(input_ids=IDS).logits
    for place in (5, 6, 12):
        other = IDS.clone()
        other[0, place] += 1
        same = (model(input_ids=other).logits == logits).all(2)
        assert same[0, :place].all() == (place >= 6)  # the predictor reads the first six
        assert same[1].all()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(IDS, attention_mask=torch.ones_like(IDS), **options)
    assert_close(
        torch.stack(made.logits, 1), model(input_ids=made.sequences).logits[:, 19:-1], 1e-4
    )


def test_gates_and_their_cascade_match_a_hand_calculation():
    logits = torch.tensor([[[9.0, -2, 1], [9, 9, 4], [9, 9, 9]]])  # three layers of one head
    first, skip, second = (1 / (1 + math.exp(-z / 2)) for z in (-2, 1, 4))
    soft = [[0, first, skip], [0, 0, second / (1 + math.exp(-5 * first))], [0, 0, 0]]
    assert_close(gates_from(logits, 1, "soft", 2, 5)[0], torch.tensor(soft))
    assert gates_from(logits, 1, "hard", 2, None)[0].tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert gates_from(logits, 1, "hard", 2, 5)[0].tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    graphs = torch.tensor([[1, 1, 0], [1, 0, 1], [1, 1, 0]]).bool()
    assert mean_jaccard_distance(graphs) == pytest.approx((2 / 3 + 0 + 2 / 3) / 3)


@pytest.mark.parametrize("predictor", ["encoder", "static"])
def test_more_sparsity_closes_more_gates_and_the_frozen_model_stays_out_of_it(predictor, tuning):
    own = "train.steps=10", "optim.lr=0.1", "dynamics.enabled=true"
    low, high = (
        trained(
            tuning, "olmo2", f"predictor: {predictor}, sparsity: {w}, sparsity_warmup: 0.4", *own
        )
        for w in (0, 20)
    )
    assert series(high, "val/mean_gate")[10] < series(low, "val/mean_gate")[10] - 0.1
    assert list(series(high, "topology/sparsity_weight").values())[:5] == [5, 10, 15, 20, 20]
    taus = series(high, "topology/temperature")
    assert [taus[1], taus[4], taus[10]] == pytest.approx([5, 3.8, 0.2])
    assert series(low, "val/nll_baseline") == series(high, "val/nll_baseline")
    metrics = moe_train.evaluate(low, substitute=True)
    assert metrics["val/nll_soft"] == pytest.approx(series(low, "val/loss")[10], rel=1e-6)
    assert (abs(metrics["substitute/connections/other_row/rise"]) > 1e-7) == (
        predictor == "encoder"
    )
    assert all(".graph." in key for key in open_run(high).checkpoint.manifest.tensors)
    assert "Gates between heads" in moe_train.report(high).read_text()


def test_training_changes_no_frozen_weight_and_the_baseline_is_the_plain_models_loss(
    tuning, monkeypatch
):
    models = []
    monkeypatch.setattr(running, "print_end", models.append)
    trained(tuning, "olmo2", "input_norm: ln_post")
    [trainer], plain = models, stock(saved("olmo2"))
    after = trainer.engine.model.state_dict()
    assert all(torch.equal(after[name], weight) for name, weight in plain.state_dict().items())
    [store] = trainer.plan.corpus.val.values()
    batch = pack([(store, n) for n in range(store.row_count(32))], 32)
    logits = plain(
        input_ids=batch.input_ids, position_ids=batch.position_ids, use_cache=False
    ).logits
    expected = torch.nn.functional.cross_entropy(
        logits[:, 5:].flatten(0, 1), batch.targets[:, 5:].flatten()
    )
    assert trainer.metrics["val/nll_baseline"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ("init_logit: -99, sparsity: 0", 1),
        ("init_logit: 99", 8),
        ("init_logit: 99, sparsity: 0", None),
    ],
)
def test_gates_that_are_all_alike_raise_the_alarm(settings, first, tuning):
    run = trained(
        tuning,
        "llama",
        f"predictor: static, {settings}",
        "train.steps=40",
        "alarms.ignore=no_gradient",
    )
    assert [(a["kind"], a["first_step"]) for a in status_of(run)["alarms"]] == [
        ("gate_collapse", first)
    ] * bool(first)


LAYOUTS = [(norm, layout) for norm in NORMS for layout in ("ddp", "fsdp", "zero2", "zero3")]


@pytest.mark.parametrize(("norm", "layout"), sampled(LAYOUTS, [("rms_pre", "zero3")]))
def test_verify_passes(norm, layout, tuning):
    found = moe_train.verify(
        None, *tuning, *gated("olmo2", f"input_norm: {norm}"), layouts=[layout]
    )
    assert [step.mismatches for step in found.layouts[layout]] == [[], [], []]


@pytest.mark.parametrize(("norm", "layout"), sampled(LAYOUTS, [("ln_post", "zero2")]))
def test_a_resume_is_exact(norm, layout, tuning):
    own = (
        "checkpoint.every=3",
        "log={diag_steps: 1, sample_tokens: 3}",
        "dynamics.enabled=true",
        "train.activation_checkpointing=true",
    )
    unbroken = train_on(layout, 2, None, *tuning, *gated("olmo2", f"input_norm: {norm}"), *own)
    assert_same_run(train_on(layout, 2, copy_until(unbroken, 3)), unbroken, 0)


@pytest.mark.parametrize("key", ["pretrained", "connections.encoder"])
def test_a_frozen_model_that_has_changed_is_noticed(key, tuning, tmp_path):
    source = saved_encoder() if "encoder" in key else saved("olmo2")
    copy = shutil.copytree(source, tmp_path / "frozen")
    run = trained(tuning, "olmo2", "", f"model.{key}=frozen", "train.steps=1")
    path = max(copy.glob("*.safetensors"))
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, path)
    with pytest.raises(moe_train.UserError, match="frozen have changed"):
        moe_train.load_model(run)


@pytest.mark.parametrize(
    ("family", "own", "cause"),
    [
        ("gpt2", "", "The families are llama, mistral, qwen2, qwen3, olmo2"),
        ("mixtral", "", "The families are llama"),
        ("llama", "model.moe.experts=4", "no model.moe.experts"),
        ("llama", "model.connections.prefix=32", "leaves nothing"),
        ("llama", "model.connections.encoder=absent", "encoder: absent did not load"),
        (
            "llama",
            "model.connections.mixing=stream",
            "no effect without model.connections.kind=layers",
        ),
        ("llama", "train.lora.rank=2", "trains the gates alone"),
    ],
)
def test_what_cannot_be_gated_exits_2(family, own, cause, tuning, capsys):
    assert main(["train", *tuning, *gated(family), *own.split()]) == 2
    assert cause in capsys.readouterr().err


def test_nothing_scores_the_prefix_by_another_door(tuning):
    run = trained(tuning, "llama", "", "train.steps=1")
    model = moe_train.load_model(run)
    with pytest.raises(ValueError, match="must not be scored"):
        moe_train.train_step(model, {"input_ids": IDS}, torch.optim.SGD(model.parameters()))
    with pytest.raises(moe_train.UserError, match="must not be scored"):
        moe_train.evaluate(run, tasks=["any"])
    with pytest.raises(moe_train.UserError, match="has not changed"):
        moe_train.export(run, "out")
