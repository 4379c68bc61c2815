"""Weights that stay in their published format, against transformers' dequantised ones."""

import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.checkpoint.tensor_files import StoredTensor
from moe_train.loading.opening import open_source
from moe_train.loading.tensor_rows import read_rows, read_whole
from moe_train.loading.transformers_source import TransformersSource
from moe_train.mapped_files import file_ranges
from moe_train.models.finetune.lora import import_peft
from moe_train.models.held_weights import encodings
from moe_train.models.initial_weights import plain_name
from moe_train_kernels.matrices import Quantized, Scattered, decoded
from tests.support import quantized
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import sampled
from tests.support.peft_peer import Peer, watched_run
from tests.support.published import COMPRESSED, PUBLISHED, published, reference

FORMS = [form for form in PUBLISHED | COMPRESSED if form != "int3"]


def matrices_of(model):
    return {name: weight.data for name, weight in model.named_parameters() if weight.ndim > 1}


def opened(folder):
    return TransformersSource(str(folder))


@pytest.mark.parametrize("form", FORMS)
def test_held_mapped_and_decoded_weights_are_transformers_bit_for_bit(form):
    source = opened(published(form))
    for name, expected in matrices_of(reference(form)).items():
        assert source.read(name).equal(expected), name
        assert read_rows(source.decoded(name), slice(1, 27)).equal(expected[1:27]), name
        mapped = source.mapped(name)
        assert decoded(mapped, torch.float32).equal(expected), name
        encoding = source.encoding(name)
        assert encoding or not name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if encoding:
            held = read_whole(source.tensor(name))
            assert held.nbytes < 0.65 * 2 * expected.numel()
            assert Quantized(held, encoding).decode(torch.float32).equal(expected), name
            assert mapped.encoding == encoding


@pytest.mark.parametrize(
    "form",
    sampled([(form,) for form in FORMS], [("fp8",), ("mxfp4",), ("int4_zeros",), ("nvfp4",)]),
)
def test_a_run_s_logits_and_adapter_gradients_are_peft_s_on_the_dequantised_files(form, tuning):
    job = f"model.pretrained={published(form)}", *tuning, "optim.lr=0.02", "balance={load: 0, z: 0}"
    job += ("train={lora: {rank: 3}, precision: fp32, steps: 2, clip: 0}",)
    _, model, weights, gradients = watched_run(*job)
    assert any(name.endswith("experts.down_proj") for name in map(plain_name, encodings(model)))
    peer = Peer(*job, base=reference(form))
    peer.take(weights)
    peer.backward(step=2)
    assert min(gradient.abs().max() for gradient in gradients.values()) > 1e-4
    expected = {name: parameter.grad for name, parameter in peer.trained.items()}
    torch.testing.assert_close(peer.as_peft(gradients), expected, rtol=0, atol=1e-5)
    peer.take({name: model.get_parameter(name) for name in weights})
    assert_same_logits(model, peer.model)


def test_a_peft_adapter_leaves_its_base_encoded_but_for_what_it_replaces():
    peft = import_peft()
    settings = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["k_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(reference("fp8"), settings)
    adapted.save_pretrained("adapter")
    source = open_source("adapter")
    kept, replaced = (f"model.layers.0.self_attn.{kind}_proj.weight" for kind in "qk")
    assert source.mapped(kept).encoding == source.encoding(kept)
    assert (source.encoding(replaced), source.mapped(replaced)) == (None, None)
    assert_same_logits(moe_train.load_model("adapter"), adapted)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_s_parts_go_back_to_the_tensors_that_they_came_from(form):
    weights = opened(published(form)).weights
    files = {key: x for path in weights.paths for key, x in load_file(path).items()}
    assert weights.packed
    for packed in weights.packed.values():
        tensors = packed.as_stored(packed.read())
        assert len(tensors) == 2 + packed.format.has_zeros
        for key, tensor in tensors.items():
            assert (tensor.dtype, tensor.shape) == (files[key].dtype, files[key].shape)
            assert tensor.flatten().view(torch.uint8).equal(files[key].flatten().view(torch.uint8))


@pytest.mark.parametrize("form", ["fp8", "mxfp4", "int4", "mxfp8", "nvfp4", "int4_stacks", "int3"])
def test_the_config_alone_tells_the_encodings_that_the_files_have(form):
    Path("base").mkdir()
    shutil.copy(published(form) / "config.json", "base")
    stated, real = TransformersSource("base", fetch_weights=False), opened(published(form))
    for name in real.outline.state_dict():
        assert stated.encoding(name) == real.encoding(name), name
    assert stated.is_quantized == (form != "int3")


@pytest.mark.parametrize("form", ["fp8", "mxfp4", "int4", "nvfp4"])
def test_opening_and_mapping_read_no_weight(form, monkeypatch):
    folder = published(form)
    monkeypatch.delattr(StoredTensor, "read")
    source = opened(folder)
    source.check()
    stack = source.mapped("model.layers.1.mlp.experts.gate_up_proj")
    assert len(stack.pieces) == 4
    for pieces in stack.pieces:
        assert all(file_ranges([each.codes]) and file_ranges([each.scales]) for each in pieces)


@pytest.mark.parametrize(
    ("family", "dtype", "kind"),
    [
        ("mixtral", torch.bfloat16, Scattered),
        ("granitemoe", torch.float16, torch.Tensor),
        ("gpt_oss", torch.float32, torch.Tensor),
    ],
)
def test_plain_weights_are_mapped_too(family, dtype, kind):
    source = opened(saved(family, dtype))
    for name, expected in matrices_of(stock(saved(family, dtype))).items():
        mapped = source.mapped(name)
        assert isinstance(mapped, kind if expected.ndim == 3 else torch.Tensor)
        assert decoded(mapped, torch.float32).equal(expected), name
    assert not source.is_quantized


@pytest.mark.parametrize("is_quantized", [False, True])
def test_stacks_that_transformers_would_transpose_are_used_as_they_lie(is_quantized):
    text = {"hidden_size": 16, "moe_intermediate_size": 12, "num_experts": 3, "vocab_size": 8}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    model.save_pretrained("base")
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    expected = model.get_parameter(name).data
    tensors = load_file("base/model.safetensors") | {name: expected.mT.contiguous()}
    save_file(tensors, "base/model.safetensors")
    source = opened(quantized.as_fp8("base", "fp8", (5, 16), name) if is_quantized else "base")
    if is_quantized:
        codes, scales = quantized.fp8_blocks(expected.mT, (5, 16))
        expected = (codes.float() * quantized.spread(scales, (5, 16), codes.shape)).mT
    assert source.mapped(name).is_flipped
    assert source.mapped(name).decode(torch.float32).equal(expected)
    assert source.read(name).equal(expected)


def test_a_layout_that_no_format_describes_is_dequantised_and_the_log_says_so(caplog):
    source = opened(published("int3"))
    with caplog.at_level(logging.INFO, "moe_train"):
        source.check()
    assert "dequantising 12 weights, such as model.layers.0.self_attn.q_proj" in caplog.text
    assert source.mapped("model.layers.0.mlp.experts.down_proj") is None
    for name, expected in matrices_of(reference("int3")).items():
        assert source.read(name).equal(expected), name


def test_a_stack_with_only_some_experts_quantised_is_dequantised():
    plain = saved("qwen3_moe", torch.bfloat16, wide=True)
    source = opened(quantized.as_fp8(plain, "base", pattern=r"experts\.[02]\..*weight$"))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert (source.encoding(name), source.mapped(name)) == (None, None)
    assert source.read(name)[::2].equal(opened(published("fp8")).read(name)[::2])
    assert source.read(name)[1::2].equal(opened(plain).read(name)[1::2])
