"""A peft folder opens as peft and transformers load it, and training goes on from it."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train import UserError
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until
from tests.support.pairs import dpo_settings, pairs
from tests.support.runs import series

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# All that an adapter can have and still be trained further as it is.
ELABORATE = {
    "target_parameters": STACKS,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3, "down_proj": 1},
    "alpha_pattern": {"layers.0.self_attn.q_proj": 1, "gate_up_proj": 7},
    "trainable_token_indices": [7, 14],
}


def tuned_with_peft(base, folder="adapter", resized=None, **settings):
    """Save an adapter with random values, and return peft's model that has it."""
    model = stock(base)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        if resized:
            model.resize_token_embeddings(resized, mean_resizing=False)
        usual = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def assert_opens_as(folder, expected):
    for plain in (False, True):
        assert_same_logits(materialize(open_source(folder), plain=plain), expected, 2e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", ELABORATE),
        ("gpt_oss", {"target_parameters": STACKS}),  # whose stacks are transposed
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("mixtral", {"target_parameters": ["gate.weight"], "modules_to_save": ["norm", "lm_head"]}),
        ("mistral", {"target_modules": ["q_proj", "lm_head", "embed_tokens"], "resized": 270}),
        ("qwen2", {"bias": "lora_only", "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_gives_pefts_logits(family, settings):
    expected = tuned_with_peft(saved(family), **settings)
    assert_opens_as("adapter", expected)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"trainable_token_indices": [7, 14]}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
    ],
)
def test_tied_matrices_part_only_where_the_adapter_parts_them(settings, stays_tied):
    expected = tuned_with_peft(saved("llama"), **settings)
    assert_opens_as("adapter", expected)
    assert open_source("adapter").config.tie_word_embeddings == stays_tied


def test_an_adapter_beside_the_weights_goes_on_them_whatever_base_it_names():
    folder = shutil.copytree(saved("qwen3"), Path("model"))
    tuned_with_peft(saved("qwen3"), folder)
    edit_adapter_config(folder, base_model_name_or_path=str(saved("llama")))
    assert_opens_as(folder, stock(folder))


def test_an_adapter_from_before_experts_were_stacked_adapts_their_stacks():
    expected = stock(saved("mixtral"))
    tensors = {}
    for number, layer in enumerate(expected.model.layers):
        stacks = layer.mlp.experts
        gates, ups = stacks.gate_up_proj.data.chunk(2, 1)
        for name, stack in {"w1": gates, "w3": ups, "w2": stacks.down_proj.data}.items():
            for expert, weight in enumerate(stack):
                a, b = torch.randn(2, weight.shape[1]) / 5, torch.randn(len(weight), 2) / 5
                weight += 3 / 2 * b @ a
                path = f"base_model.model.model.layers.{number}.block_sparse_moe.experts.{expert}"
                tensors |= {f"{path}.{name}.lora_A.weight": a, f"{path}.{name}.lora_B.weight": b}
    settings = {"r": 2, "lora_alpha": 3, "base_model_name_or_path": str(saved("mixtral"))}
    peft.LoraConfig(target_modules=["w1", "w2", "w3"], **settings).save_pretrained("adapter")
    save_file(tensors, "adapter/adapter_model.safetensors")
    assert_opens_as("adapter", expected)


def edit_adapter_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True, which plain LoRA cannot follow; merge it"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"peft_type": "IA3"}, "IA3 adapter, and not LoRA"),
        ({"base_model_name_or_path": "gone"}, "its base model cannot be opened"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "lacks .*k_proj.lora_A"),
        ({"target_modules": ["q_proj"]}, "has .*v_proj.lora_A"),
        ({"r": 4}, "peft cannot put .* size mismatch"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, message):
    tuned_with_peft(saved("llama"))
    edit_adapter_config("adapter", **changes)
    with pytest.raises(UserError, match=message):
        open_source("adapter")


def test_sft_and_dpo_go_on_with_the_adapter_and_export_one_for_its_base(tuning):
    base = saved("qwen3_moe", torch.bfloat16)
    start = tuned_with_peft(base, **ELABORATE)
    still = "optim.lr=0", "train.steps=1"
    sft = moe_train.train(None, *tuning, "model.pretrained=adapter", *still, "run.dir=sft").dir
    assert_same_logits(materialize(open_source(sft)), start, 2e-5)

    steps = "train={steps: 2, lora: {dropout: 0.2}}", "checkpoint.every=1", "optim.lr=1e-2"
    pair_settings = dpo_settings(pairs(20), pairs(6, 1))
    dpo = moe_train.train(None, *tuning, "run.init_from=sft", *pair_settings, *steps).dir
    assert series(dpo, "val/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert series(dpo, "val/reward_margin")[2] > 0.001
    shutil.rmtree(sft)
    shutil.rmtree("adapter")
    assert_same_run(moe_train.train(copy_until(dpo, 1)).dir, dpo)
    trained = materialize(open_source(dpo))
    assert trained.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16

    tuned_with_peft(base, **ELABORATE)
    assert moe_train.export(dpo, "out", format="adapter").in_full == ()
    tensors = "adapter_model.safetensors"
    before, after = (load_file(Path(folder, tensors)) for folder in ("adapter", "out"))
    factors = [key for key in before if ".lora_" in key]
    assert all(after[key].shape == before[key].shape for key in factors)
    assert_same_logits(peft.PeftModel.from_pretrained(stock(base), "out"), trained, 2e-5)


def test_modules_to_save_train_further_and_qlora_takes_the_adapters_rank(tuning):
    tuned_with_peft(saved("mistral", wide=True), modules_to_save=["lm_head"])
    settings = "model={pretrained: adapter, quantize: nf4}", "train.steps=1"
    train = moe_train.load_config(moe_train.train(None, *tuning, *settings).dir).train
    assert (train.lora.rank, train.lora.alpha, train.unfreeze) == (2, 3, ["output"])


@pytest.mark.parametrize("rank", [0, 4])
def test_another_rank_starts_from_the_merged_adapter(rank, tuning):
    start = tuned_with_peft(saved("llama", torch.bfloat16))
    settings = "model.pretrained=adapter", f"train.lora.rank={rank}", "optim.lr=0", "train.steps=1"
    source = open_source(moe_train.train(None, *tuning, *settings).dir)
    assert source.lora.rank == rank
    assert_same_logits(materialize(source), start)
