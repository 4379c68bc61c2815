import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import moe_train
from moe_train.errors import UserError
from moe_train.loading.architecture import architecture_backbone
from moe_train.models.counts import flops_per_token
from moe_train.optim.optimizers import make_optimizer
from moe_train.training.plan import plan_model
from moe_train.training.request import read_request
from tests.support.families import assert_same_logits
from tests.support.layouts import assert_same_run, copy_until, sampled, train_on
from tests.support.runs import series

SMALL = "model={layers: 2, hidden_size: 32, heads: 2, moe: {experts: 4, top_k: 2}}"
LINEAR, FULL = "linear_attention", "full_attention"


@pytest.fixture
def job(corpus_file):
    return (
        f"data={{train: {corpus_file}, tokenizer: bytes, seq_len: 32}}",
        "train={steps: 4, batch_size: 4}",
        "checkpoint.every=2",
        "log={every: 1, diag_steps: 0, sample_tokens: 0, mlflow: false, report: false}",
        "log.peak_tflops=1",
        "dynamics.enabled=false",
    )


def planned(architecture, *overrides):
    given = f"model.architecture={architecture}", "data.train=builtin", *overrides
    request = read_request(None, given)
    request.check_trainable()
    return plan_model(request)


def backbone(architecture, *overrides):
    return architecture_backbone(planned(architecture, *overrides).config, 300)


def test_a_hybrid_learns_resumes_without_its_file_and_exports_as_its_class(job):
    transformers.Qwen3_5MoeConfig().to_json_file("hybrid.json")
    given = "model.architecture=hybrid.json", SMALL, *job, "optim={name: muon, warmup_steps: 0}"
    run = moe_train.train(None, *given).dir
    losses = series(run, "train/loss")
    assert run.name == "hybrid"
    assert losses[4] < losses[1] - 0.2

    Path("hybrid.json").unlink()
    stopped = copy_until(run, 2)
    assert_same_run(moe_train.train(stopped).dir, run)
    stopped = copy_until(run, 2)
    assert_same_run(moe_train.train(None, *given, f"run.dir={stopped.parent}").dir, run)

    moe_train.export(run, "export")
    loaded = AutoModelForCausalLM.from_pretrained("export")
    assert type(loaded) is transformers.Qwen3_5MoeForCausalLM
    assert loaded.config.layer_types == [LINEAR, FULL]
    assert loaded.config.eos_token_id == moe_train.load_tokenizer(run).eos_token_id
    assert_same_logits(moe_train.load_model(run), loaded)

    tuned = moe_train.train(None, f"run.init_from={run}", *job, "train.lora.rank=2").dir
    assert series(tuned, "val/loss")[0] == pytest.approx(series(run, "val/loss")[4], rel=0.05)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    sampled([("zero3+ep2", 2), ("fsdp", 2), ("zero2", 2)], [("zero3+ep2", 2)]),
)
def test_the_first_weights_and_the_steps_do_not_depend_on_the_layout(job, layout, ranks):
    given = "model.architecture=deepseek_v3", SMALL, *job, "optim={name: sgd, lr: 0.1}"
    given += ("balance={bias_rule: quantile}", "train={steps: 2, micro_batch_size: 2}")
    alone = train_on("single", 1, None, *given, "run.dir=alone")
    assert_same_run(train_on(layout, ranks, None, *given, "run.dir=spread"), alone)


def test_matrices_are_drawn_as_ours_are_and_the_rest_as_the_family_has_it(job):
    still = "optim.lr=0", "train.steps=1", "model={init_std: 0.05, init_scale: {embedding: 10}}"
    given = "model.architecture=qwen3_next", SMALL, *job, *still
    first, second = (
        moe_train.load_model(moe_train.train(None, *given, f"run.seed={seed}").dir).model
        for seed in (0, 1)
    )
    block = first.layers[0]
    assert first.embed_tokens.weight.std().item() == pytest.approx(0.5, rel=0.1)
    assert block.mlp.experts.gate_up_proj.std().item() == pytest.approx(0.05, rel=0.1)
    assert not block.input_layernorm.weight.any()  # which this family adds to 1
    assert block.linear_attn.norm.weight.eq(1).all()
    rates = block.linear_attn.A_log.exp()
    assert 0 < rates.min() <= rates.max() <= 16
    assert not block.linear_attn.A_log.equal(second.layers[0].linear_attn.A_log)


def test_without_sizes_it_has_its_own_and_the_defaults_of_pre_training():
    config = planned("mixtral").config
    assert (config.model.hidden_size, config.model.layers) == (4096, 32)
    assert (config.model.moe.experts, config.model.moe.expert_size) == (8, 14336)
    assert (config.optim.lr, config.optim.weight_decay) == (3e-3, 0.1)
    assert config.data.tokenizer == "bpe"


def test_size_scales_every_width_and_count_in_proportion():
    # Its defaults have a width of 2,048, 16 heads of 256, and 16 and 32 linear heads of 128.
    config = backbone("qwen3_5_moe", "size.depth=4")
    assert config.layer_types == [LINEAR, LINEAR, LINEAR, FULL]
    assert (config.hidden_size, config.num_attention_heads, config.head_dim) == (256, 4, 64)
    assert (config.linear_num_key_heads, config.linear_num_value_heads) == (4, 8)
    assert config.linear_key_head_dim == 32
    assert (config.num_experts, config.num_experts_per_tok) == (32, 4)
    assert config.moe_intermediate_size == config.shared_expert_intermediate_size == 128


def test_a_deeper_model_continues_the_pattern_and_a_shallow_one_keeps_an_moe_layer():
    assert backbone("qwen3_5_moe", "model.layers=48").layer_types[40:] == 2 * [*3 * [LINEAR], FULL]
    assert planned("deepseek_v3", "size.depth=2").config.model.moe.layers == [1]


def test_a_mamba_mixer_with_a_width_of_its_own_follows_the_models():
    config = backbone("falcon_h1", "size.depth=2")  # whose defaults are 1,024 to a width of 4,096
    assert config.mamba_n_heads * config.mamba_d_head == config.mamba_d_ssm == 32


def test_overrides_win_over_what_would_follow_from_the_sizes():
    config = backbone("qwen3_5_moe", "size.depth=4", "model.overrides.linear_key_head_dim=48")
    assert (config.linear_key_head_dim, config.linear_value_head_dim) == (48, 32)


def test_ngram_tables_are_planned_before_the_tokenizer_gives_their_end_token():
    tables = "model.overrides={ple_layer_ids: [1], ngram_vocab_size_base: 101}"
    plan = planned("qwen4_moe", "size.depth=2", tables)
    model = plan.empty_model(plan.config, None).model
    assert any("ngram_embedding" in name for name, _ in model.named_parameters())


def test_a_budget_counts_the_architectures_own_flops():
    plan = planned("deepseek_v3", "size={depth: 2, flops: 1e12}")
    config = plan.config
    model = plan.empty_model(config, None).model
    matrices = {n: p.numel() for n, p in model.named_parameters() if p.ndim > 1}
    routed = sum(size for name, size in matrices.items() if ".experts." in name)
    weights = sum(matrices.values()) - matrices["model.embed_tokens.weight"] - routed * 7 / 8
    tokens = config.train.steps * config.train.batch_size * config.data.seq_len
    assert 0.8e12 < 6 * weights * tokens < 1e12  # attention's scores take the rest


@pytest.mark.parametrize("model", ["model.architecture=deepseek_v3", "model.mtp=0"])
def test_a_budget_counts_the_vocabulary_of_a_named_tokenizer(model):
    given = model, "size={depth: 2, flops: 1e13}", "data={train: builtin, tokenizer: bytes}"
    plan = plan_model(read_request(None, given))
    config = plan.config
    trained = plan.empty_model(config, plan.tokenizer(config)).model
    tokens = config.train.steps * config.train.batch_size * config.data.seq_len
    assert flops_per_token(trained, config.data.seq_len) * tokens == pytest.approx(1e13, rel=0.01)


@pytest.mark.parametrize("architecture", ["granitemoe", "llama", "null"])
def test_a_saved_config_takes_another_size_as_the_first_command_would(architecture):
    first = planned(architecture, "size={depth: 1, flops: 1e11}", "data.tokenizer=bytes").config
    size = "size={depth: 2, flops: 1e12}"
    again = plan_model(read_request(first.model_dump(mode="json"), [size])).config
    fresh = planned(architecture, size, "data.tokenizer=bytes").config
    assert (again.size, again.train.steps) == (fresh.size, fresh.train.steps)
    assert again.model.model_dump() == fresh.model.model_dump()
    assert again.balance.model_dump() == fresh.balance.model_dump()


def test_a_saved_config_takes_another_depth_and_width():
    saved = planned("granitemoe", SMALL).config.model_dump(mode="json")
    model = plan_model(read_request(saved, ["model={layers: 3, hidden_size: 64}"])).config.model
    assert (model.moe.layers, model.head_size) == ([0, 1, 2], 32)


def test_size_drops_the_multipliers_that_were_tuned_for_another_recipe():
    factors = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6}
    transformers.GraniteMoeConfig(**factors).to_json_file("granite.json")
    sized = backbone("granite.json", "size.depth=4", "model.overrides.logits_scaling=2")
    assert [getattr(sized, key) for key in factors] == [1, 1, 2]
    assert sized.attention_multiplier == 1 / 8
    assert backbone("granite.json", SMALL).embedding_multiplier == 12


def test_size_makes_up_for_an_embedding_that_the_family_scales():
    plain, scaled = (planned(name, "size.depth=1").config for name in ("llama", "gemma3_text"))
    # Gemma multiplies by the root of its width, 64.
    assert scaled.model.init_scale["embedding"] == plain.model.init_scale["embedding"] / 8
    assert scaled.optim.lr_scale == plain.optim.lr_scale | {"embedding": 10 / 8}
    again = plan_model(read_request(scaled.model_dump(mode="json"))).config
    assert again.model.init_scale == scaled.model.init_scale


def test_longrope_keeps_a_factor_for_each_frequency_of_a_smaller_head():
    factors = [float(n) for n in range(1, 49)]  # for heads of 96
    rope = {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
    transformers.Phi3Config(rope_parameters=rope).to_json_file("phi.json")
    assert backbone("phi.json", "size.depth=2").rope_parameters["long_factor"] == factors[::3]


def test_a_run_folder_may_have_the_name_of_its_family(job):
    given = "model={architecture: llama, layers: 1, hidden_size: 32}", *job, "run.dir=llama"
    moe_train.train(None, *given, "train.steps=1")
    assert moe_train.load_config("llama").model.architecture == "llama"
    assert 2 in series(moe_train.train(None, *given, "train.steps=2").dir, "train/loss")


def test_the_recipe_balances_by_a_bias_only_where_the_routers_have_one():
    with_bias, without = (
        planned(name, "size.depth=2").config.balance for name in ("deepseek_v3", "mixtral")
    )
    assert (with_bias.bias_rule, with_bias.bias_rate, with_bias.load) == ("quantile", 1, 0)
    assert (without.bias_rate, without.load) == (0, 0.01)
    assert planned("mixtral", "size.depth=2", "balance.load=0.05").config.balance.load == 0.05


def test_muon_takes_linear_attentions_projections_unless_a_stored_run_did_not(job):
    plan = planned("qwen3_next", SMALL, "optim.name=muon")
    model = plan.empty_model(plan.config, None).model
    stepped = {name.split(".", 3)[3] for name in make_optimizer(plan.config.optim, model).matrices}
    assert {"linear_attn.in_proj_qkvz.weight", "linear_attn.out_proj.weight"} <= stepped
    assert not {"linear_attn.conv1d.weight", "mlp.gate.weight"} & stepped

    stored = moe_train.load_config("fast").model_dump(mode="json")
    del stored["optim"]["matrices"]
    Path("stored.yaml").write_text(json.dumps(stored))
    assert moe_train.load_config("stored.yaml").optim.matrices == ["attention", "mlp", "experts"]


def test_a_published_folder_gives_its_shape_and_nothing_of_its_files():
    config = transformers.GraniteMoeConfig(num_hidden_layers=3, dtype=torch.bfloat16)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained("published")
    ours = backbone("published")
    assert (ours.num_hidden_layers, ours.vocab_size) == (3, 300)
    assert not hasattr(ours, "quantization_config")
    shutil.move("published/config.json", "elsewhere.json")
    with pytest.raises(UserError, match="published, which has no config"):
        backbone("published")


def test_a_wrong_value_in_a_file_is_not_blamed_on_the_sizes():
    Path("text.json").write_text('{"model_type": "llama", "hidden_size": "64"}')
    with pytest.raises(UserError, match=r"cannot read the config of text\.json.*hidden_size"):
        planned("text.json")


@pytest.mark.parametrize(
    ("architecture", "override", "message"),
    [
        ("mixtral", "model.overrides.hiden_act=gelu", "has hiden_act, but .* hidden_act"),
        ("mixtral", "model.overrides.vocab_size=7", "follows from the tokenizer"),
        ("mixtral", "model.overrides.hidden_act=nonsense", "build mixtral.*not know .nonsense"),
        ("mixtral", "model.moe.experts=0", "name a dense architecture"),
        ("mixtral", "model.moe.router=hash", "is hash, but mixtral says softmax"),
        ("mixtral", "model.moe.noise=0.1", "no effect with model.architecture"),
        ("mixtral", "model.pretrained=gpt2", "leave one of the two out"),
        ("mixtral", "objective.name=masked", "predicts the next token"),
        ("llama", "model.moe.experts=4", "is 4, but llama says 0"),
        ("llama", "model.overrides.attention_dropout=0.1", "set model.dropout instead"),
        ("llama", "model.overrides.initializer_range=0.1", "set model.init_std instead"),
        ("mixtral", "model.overrides.router_aux_loss_coef=0.1", "set balance.load"),
        ("gemma3_text", "model.rope_theta=500", "no single RoPE base"),
        ("qwen3_mo", "run.seed=0", "did you mean qwen3_moe"),
        ("absent.json", "run.seed=0", "no such file"),
        ("vit", "run.seed=0", "vit is not a causal LM"),
    ],
)
def test_what_cannot_apply_is_refused_with_its_cause(architecture, override, message):
    with pytest.raises(UserError, match=message):
        planned(architecture, override)
