"""Any folder gives transformers' logits, from weights that stay as they are stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from moe_train.loading.placement import Placement
from moe_train_kernels import linear
from tests.support.families import assert_same_logits, logits_of, saved, stock


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def in_one_file(family, folder="model"):
    stock(saved(family)).save_pretrained(folder)
    return Path(folder, "model.safetensors")


@pytest.mark.parametrize("is_same", [False, True])
def test_a_stored_head_overrules_a_tied_config_only_if_it_differs(is_same):
    path = in_one_file("mistral")
    tensors = load_file(path)
    if is_same:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, path)
    edit_config("model", tie_word_embeddings=True)
    model = materialize(open_source("model"))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_same
    assert_same_logits(model, stock("model"))


@pytest.mark.parametrize("name", ["model.safetensors", "named.safetensors"])
def test_files_from_an_earlier_save_are_passed_over_as_transformers_does(name):
    folder = shutil.copytree(saved("llama"), Path("model"))
    later = {key: tensor / 2 for key, tensor in load_file(in_one_file("llama", "other")).items()}
    save_file(later, folder / name)
    if name != "model.safetensors":
        edit_config(folder, transformers_weights=name)
    model = materialize(open_source(folder))
    assert model.model.norm.weight.equal(later["model.norm.weight"])
    assert_same_logits(model, stock(folder))


def test_16_bit_weights_are_never_widened_and_compute_in_the_dtype_that_is_asked(monkeypatch):
    monkeypatch.setitem(linear._DECODED_AT_ONCE, "cpu", 100)  # so that it goes by blocks
    folder = saved("qwen3_moe", torch.bfloat16)
    exact, fast = (materialize(open_source(folder), t) for t in (torch.float32, torch.bfloat16))
    assert exact.lm_head.weight.dtype == torch.bfloat16
    assert exact.model.layers[1].mlp.experts.gate_up_proj.dtype == torch.bfloat16
    assert_same_logits(exact, stock(folder))
    assert {weight.dtype for weight in fast.parameters()} == {torch.bfloat16}
    assert logits_of(fast).dtype == torch.bfloat16
    assert (logits_of(fast) - logits_of(exact)).norm() < 0.05 * logits_of(exact).norm()


def test_a_qlora_run_keeps_its_codes_and_its_adapters_apart_however_it_is_placed(tuning):
    base = f"model={{pretrained: {saved('mixtral', wide=True)}, quantize: nf4}}"
    settings = "train={steps: 2, lora: {rank: 2}, unfreeze: attention}", "optim.lr=0.01"
    source = open_source(moe_train.train(None, *tuning, base, *settings).dir)
    model = materialize(source)
    layer = model.model.layers[0]
    assert layer.mlp.experts.down_proj.dtype == torch.uint8
    assert layer.mlp.experts.lora_B_down_proj.any()
    assert layer.self_attn.q_proj.base_layer.weight.dtype == torch.float32
    assert_same_logits(model, materialize(source, plain=True), 1e-4)

    assert_same_logits(materialize(source, placement=Placement(offload="disk")), model, 0)


def test_a_narrow_weight_that_is_unfrozen_gets_a_gradient():
    model = materialize(open_source(saved("mistral", torch.bfloat16)))
    expected = stock(saved("mistral", torch.bfloat16))
    model.lm_head.weight.requires_grad_(True)
    ids = torch.arange(8)[None]
    for each in (model, expected):
        each(input_ids=ids, labels=ids).loss.backward()
    torch.testing.assert_close(model.lm_head.weight.grad, expected.lm_head.weight.grad.bfloat16())
