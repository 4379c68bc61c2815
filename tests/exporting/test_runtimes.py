"""What other runtimes read of an export. benchmarks/export_runtimes.py runs the real ones."""

import json
import os
import resource
import stat
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moe_train
from moe_train.cli import main
from moe_train.data.tokenizer import named_tokenizer
from moe_train.exporting import logit_check
from moe_train.exporting.config_files import write_configs, write_tokenizer
from moe_train.exporting.runtimes import verdicts
from moe_train.models.hf.export_forms import ExportForm, portable_form
from tests.support.families import MOE, SIZES, assert_same_logits, saved

PLAIN = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
AS_PUBLISHED = {"original_max_position_embeddings": 8192}
BY_LAYER = {"sliding_attention": PLAIN, "full_attention": YARN | {"rope_theta": 500.0}}


def config_of(family, **changes):
    settings = json.loads(json.dumps(SIZES | MOE.get(family, {}) | changes))
    return transformers.AutoConfig.for_model(family, **settings)


def read(name):
    return json.loads(Path("out", name).read_text())


def export(*overrides, **options):
    run = moe_train.train(None, *overrides, "train.steps=1")
    return run.dir, moe_train.export(run.dir, "out", **options)


def test_an_export_has_the_keys_that_transformers_4_reads(quick):
    export(*quick, "model.rope_theta=300")
    assert read("config.json").items() >= {"rope_theta": 300, "num_experts": 4}.items()
    tokenizer = read("tokenizer_config.json")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer["model_input_names"] == ["input_ids", "attention_mask"]
    assert not Path("out/merges.txt").exists()


@pytest.mark.parametrize(
    ("family", "rope", "keys"),
    [
        ("gpt_oss", PLAIN, {"rope_theta": 300, "rope_scaling": None}),  # whose default is YaRN
        ("llama", PLAIN | LLAMA3, {"rope_theta": 300, "rope_scaling": LLAMA3}),
        ("glm4_moe", PLAIN | {"partial_rotary_factor": 0.5}, {"partial_rotary_factor": 0.5}),
        ("gemma3_text", BY_LAYER, {"rope_theta": 500, "rope_local_base_freq": 300}),
    ],
)
def test_rotary_positions_have_both_spellings(family, rope, keys):
    kinds = {"layer_types": list(rope)} if rope is BY_LAYER else {}
    config = config_of(family, rope_parameters=rope, **kinds)
    model = transformers.AutoModelForCausalLM.from_config(config)
    write_configs(Path("out"), model, model.generation_config, torch.float32)
    assert read("config.json").items() >= keys.items()
    assert transformers.AutoConfig.from_pretrained("out").rope_parameters == config.rope_parameters


def test_a_tokenizer_keeps_its_ids_and_special_tokens_in_the_older_spelling():
    tokenizer, text = named_tokenizer("bytes"), "é<|endoftext|><|endoftext|><turn>"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    write_tokenizer(Path("out"), tokenizer)
    assert "extra_special_tokens" not in read("tokenizer_config.json")
    assert len(Path("out/merges.txt").read_text().split()) == 2  # llama.cpp needs one merge
    reloaded = transformers.AutoTokenizer.from_pretrained("out")
    assert reloaded.encode(text, add_special_tokens=False) == [0xC3, 0xA9, 256, 256, 257]
    assert "<turn>" in reloaded.all_special_tokens


def test_glm4_moe_has_its_own_head_and_no_groups_that_limit_nothing(quick):
    moe = "model.moe={router: sigmoid, selection_groups: 2, top_groups: 2}"
    export(*quick, moe, "model.tie_embeddings=true")
    weights, config = load_file("out/model.safetensors"), read("config.json")
    assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
    assert config.items() >= {"tie_word_embeddings": False, "n_group": 1, "topk_group": 1}.items()


def test_qwen2_moe_has_a_head_biases_and_a_gate_that_is_not_zero(tuning):
    export(
        *tuning,
        f"model.pretrained={saved('llama')}",
        "model.moe={experts: 4, top_k: 1}",
        dtype="fp16",
    )
    weights = load_file("out/model.safetensors")
    assert torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
    assert not weights["model.layers.1.self_attn.k_proj.bias"].any()
    logit = weights["model.layers.1.mlp.shared_expert_gate.weight"].float() @ torch.arange(16.0)
    assert torch.nn.functional.silu(logit) / logit == pytest.approx(0.5, abs=1e-5)  # as llama.cpp


def test_a_fine_tuned_family_gets_the_same_care_and_keeps_its_own_weights():
    tuned = config_of("qwen2_moe", tie_word_embeddings=True)
    form, shape = portable_form(tuned, tuned), torch.Size([1])
    assert (form.config.tie_word_embeddings, tuned.tie_word_embeddings) == (False, True)
    stored = {"model.embed_tokens.weight": 1, "q_proj.bias": 2, "shared_expert_gate.weight": 3}
    names = "lm_head.weight", "q_proj.bias", "shared_expert_gate.weight"
    assert [form.tensor(lambda n: torch.tensor(stored[n]), n, shape) for n in names] == [1, 2, 3]
    deepseek = config_of("deepseek_v3", num_nextn_predict_layers=1)
    settings = portable_form(deepseek, deepseek).config.to_dict()
    assert (settings["scoring_func"], settings["num_nextn_predict_layers"]) == ("sigmoid", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_of_any_width_run_in_transformers_as_it_comes(dtype, quick):
    run, _ = export(*quick, f"model.moe.expert_size={7 if dtype == torch.float32 else 12}")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=dtype)
    assert loaded(torch.arange(5)[None]).logits.isfinite().all()
    assert_same_logits(
        transformers.AutoModelForCausalLM.from_pretrained("out"),
        moe_train.load_model(run, merge=True),
    )


def test_a_fine_tuned_model_with_odd_experts_is_checked_by_block(tuning, monkeypatch):
    config = config_of("mixtral", intermediate_size=7)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    named_tokenizer("bytes").save_pretrained("base")
    monkeypatch.setattr(logit_check, "_SHARE_OF_MEMORY", 0)
    assert export(*tuning, "model.pretrained=base")[1].difference < 1e-5


@pytest.mark.parametrize(
    ("family", "changes", "refusing", "reason"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, [], ""),
        ("qwen3_moe", {}, ["llama.cpp"], "would normalise"),
        ("qwen2_moe", {"norm_topk_prob": True}, ["llama.cpp"], "would not normalise"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, ["llama.cpp"], "dense layers"),
        ("qwen2_moe", {"head_dim": 4}, ["transformers 4.57", "vLLM", "llama.cpp"], "heads"),
        ("qwen3", {"attention_bias": True}, ["vLLM", "llama.cpp"], "bias"),
        ("mixtral", {"sliding_window": 5}, ["llama.cpp"], "after 5 tokens"),
        ("mixtral", {"rope_parameters": PLAIN | LLAMA3}, ["llama.cpp"], "8192"),
        ("mixtral", {"rope_parameters": PLAIN | LLAMA3 | AS_PUBLISHED}, [], ""),
        ("glm4_moe", {"rope_parameters": PLAIN | LLAMA3}, ["llama.cpp"], "llama3"),
    ],
)
def test_each_runtime_that_cannot_run_a_model_is_named(family, changes, refusing, reason):
    config = config_of(family, **changes)
    found = verdicts(ExportForm(config, config), has_new_tokenizer=False)
    assert [runtime for runtime in found if not found[runtime].startswith("yes")] == refusing
    assert all(reason in found[runtime] for runtime in refusing)


@pytest.mark.parametrize(
    ("scales", "verdict"), [({}, "no: "), ({"mscale": 1.0, "mscale_all_dim": 1.0}, "yes")]
)
def test_llama_cpp_has_only_deepseeks_own_yarn(scales, verdict):
    config = config_of("deepseek_v3", rope_parameters=PLAIN | YARN | scales)
    assert verdicts(ExportForm(config, config), False)["llama.cpp"].startswith(verdict)


def test_nothing_is_promised_of_an_unchecked_family_or_of_our_own_class():
    config = transformers.GPT2Config()
    assert verdicts(ExportForm(config, config), False)["llama.cpp"] == "not checked for this family"
    assert (
        verdicts(ExportForm(config, config, "paths"), False)["vLLM"]
        == "no: it has no model with paths"
    )


def test_the_command_and_the_card_say_which_runtime_is_wrong(quick, capsys):
    run = moe_train.train(None, *quick, "train.steps=1", "model.moe.top_k=1")
    capsys.readouterr()
    assert main(["export", str(run.dir), "out"]) == 0
    for text in (capsys.readouterr().out, Path("out/README.md").read_text()):
        (line,) = (line for line in text.splitlines() if "llama.cpp" in line)
        assert "no: it would normalise the routing weights" in line


@pytest.mark.parametrize("mask", [0o002, 0o027])
def test_every_file_follows_the_umask(mask, finished_run):
    before = os.umask(mask)
    try:
        moe_train.export(finished_run.dir, "out", shard_gb=2e-5)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {0o666 & ~mask}


@pytest.mark.parametrize("file", ["model", "tokenizer.json"])
def test_a_failed_write_gives_one_error_and_leaves_nothing(file, quick, capsys):
    """The kernel refuses to grow a file past a limit, as it does on a full disk."""
    run = moe_train.train(
        None,
        *quick,
        "train.steps=1",
        "model.hidden_size=4",
        "model.layers=1",
        "model.moe.experts=0",
    )
    moe_train.export(run.dir, "whole", shard_gb=1e-9)
    sizes = {path.name: path.stat().st_size for path in Path("whole").iterdir()}
    assert max(sizes, key=sizes.get) == "tokenizer.json"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (sizes.get(file, 100) - 1, before[1]))
    try:
        status = main(["export", str(run.dir), "out", "--shard-gb", "1e-9"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (message,) = capsys.readouterr().err.splitlines()
    assert status == 2
    assert f"cannot write {Path('out').resolve()}" in message
    assert "File too large" in message
    assert not [*Path().glob("out"), *Path().glob(".export*")]
