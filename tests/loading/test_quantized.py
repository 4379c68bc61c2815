"""Quantised checkpoints, against what transformers makes of the same files."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_train
from moe_train import UserError
from moe_train.data.tokenizer import named_tokenizer
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.files.weight_files import open_weights
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.finetune.lora import import_peft
from moe_train_kernels.encoder import NAMED_FORMATS, quantize
from tests.support import quantized
from tests.support.families import MOE, SIZES, assert_same_logits, logits_of, saved, stock
from tests.support.published import PUBLISHED, dequantized, published

LORA = "train.lora.rank=2", "optim.lr=0.02", "train.steps=2", "train.precision=fp32"


def loaded(folder):
    return moe_train.load_model(folder, merge=True)


def weights_of(folder):
    return open_weights(ModelFiles(str(folder)), transformers.AutoConfig.from_pretrained(folder))


def alone(tensors, **settings):
    """The weights of a folder that has only these."""
    transformers.LlamaConfig(quantization_config=settings, dtype="float32").save_pretrained("base")
    save_file(tensors, "base/model.safetensors")
    return weights_of("base")


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, torch.bfloat16) for form in PUBLISHED), ("fp8", torch.float32)]
)
def test_the_logits_are_those_of_transformers_from_the_same_files(form, dtype):
    folder = published(form, dtype)
    assert_same_logits(loaded(folder), dequantized(folder))
    assert TransformersSource(str(folder)).dtype() == (
        "bf16" if dtype == torch.bfloat16 else "fp32"
    )


@pytest.mark.parametrize("form", PUBLISHED)
def test_the_files_look_like_those_that_were_quantised(form):
    plain = weights_of(saved(PUBLISHED[form][1], torch.bfloat16, wide=True))
    weights = weights_of(published(form))
    assert weights.stored.keys() == plain.stored.keys()
    for key, (_, shape, dtype) in plain.stored.items():
        assert weights.stored[key][1:] == (shape, dtype)
        tensor, original = weights.read(key), plain.read(key)
        assert tensor.dtype == original.dtype
        assert (tensor - original).norm() < 0.3 * original.norm()
        assert weights.read(key, slice(1, 19)).equal(tensor[1:19])


@pytest.mark.parametrize(
    "scheme",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8"],
)
def test_what_compressed_tensors_writes_gives_transformers_logits(scheme):
    import compressed_tensors as library
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    config = transformers.AutoConfig.from_pretrained(saved("qwen3", wide=True))
    config.update({"hidden_size": 128, "intermediate_size": 256, "head_dim": 128})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    settings = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, settings)
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        size = 0.3 + torch.rand(module.weight_scale.shape)
        found = calculate_qparams(-size / 2, size, module.quantization_scheme.weights)
        for name, parameter in module.named_parameters():
            if name in (names := ("weight_scale", "weight_zero_point")):
                parameter.data.copy_(found[names.index(name)])
            elif name != "weight":
                parameter.data.fill_(2)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("base")
    compressor.update_config("base")
    assert_same_logits(loaded("base"), dequantized("base"))
    assert not [key for key in weights_of("base").stored if "scale" in key]


def test_each_weight_takes_the_group_that_names_it_before_the_one_for_its_class():
    codes = torch.tensor([[0x21, 0x43, 0x65, 0x87]], dtype=torch.uint8).view(torch.int32)
    tensors = {}
    for module, width in (("attention", 4), ("experts.0", 8)):
        tensors[f"{module}.weight_packed"] = codes.clone()
        tensors[f"{module}.weight_scale"] = torch.tensor([[2.0]])
        tensors[f"{module}.weight_shape"] = torch.tensor([1, width])
    groups = {
        f"group_{bits}": {"targets": [target], "weights": {"num_bits": bits, "strategy": "channel"}}
        for target, bits in (("Linear", 8), ("re:experts", 4))
    }
    weights = alone(
        tensors, quant_method="compressed-tensors", format="pack-quantized", config_groups=groups
    )
    assert weights.stored["experts.0.weight"].shape == [1, 8]
    assert weights.read("experts.0.weight").tolist() == [[2 * (n - 8) for n in range(1, 9)]]
    assert weights.read("attention.weight").tolist() == [[-190, -122, -54, 14]]


@pytest.mark.parametrize("shape", [(9, 8), (6, 10), (3, 6, 10)])
def test_fp8_blocks_may_be_cut_short_at_the_edges(shape):
    """transformers refuses the first shape, and would take the second's blocks for 3 by 5."""
    codes, scales = quantized.fp8_blocks(torch.randn(shape), (4, 8))
    tensors = {"mtp.weight": codes, "mtp.weight_scale_inv": scales}
    weights = alone(tensors, quant_method="fp8", weight_block_size=[4, 8])
    expected = codes.float() * quantized.spread(scales, (4, 8), shape)
    assert weights.read("mtp.weight").equal(expected)
    for rows in (slice(1, 2), slice(2, 5), slice(2, None)):
        assert weights.read("mtp.weight", rows).equal(expected[rows])


@pytest.mark.parametrize(("shape", "scales"), [((2, 3), 0.5), ((2, 3), [2.0]), ((2, 1, 3), [2, 4])])
def test_fp8_may_have_one_scale_for_a_matrix(shape, scales):
    codes, scales = torch.arange(6.0).view(shape), torch.tensor(scales).float()
    tensors = {
        "a.weight": codes.to(torch.float8_e4m3fn),
        "a.weight_scale_inv": scales,
        "a.activation_scale": torch.ones(()),
    }
    weights = alone(tensors, quant_method="fp8", weight_block_size=None)
    assert list(weights.stored) == ["a.weight"]
    assert weights.read("a.weight").equal(codes * scales.view(-1, *[1] * (len(shape) - 1)))


def test_a_multimodal_model_may_have_the_settings_in_its_text_config():
    config = transformers.Qwen3VLMoeConfig()
    config.text_config.quantization_config = {"quant_method": "fp8"}
    weights = open_weights(ModelFiles(str(published("fp8"))), config)
    assert {stored.dtype for stored in weights.stored.values()} == {"BF16"}
    assert "quant" not in config.to_json_string()


@pytest.mark.parametrize(
    ("form", "narrow"),
    [
        pytest.param(None, "nf4", marks=pytest.mark.matrix),
        ("mxfp4", "nf4"),
        pytest.param("fp8", "nf4", marks=pytest.mark.matrix),
        pytest.param("int4", "nf4", marks=pytest.mark.matrix),
    ],
)
def test_a_qlora_adapter_gives_the_runs_logits_on_a_base_rounded_alike(form, narrow, tuning):
    folder = published(form) if form else saved("qwen3_moe", wide=True)
    own = f"model.pretrained={folder}", f"model.quantize={narrow}"
    run = moe_train.train(None, *tuning, *LORA, *own).dir
    assert moe_train.export(run, "adapter", format="adapter").in_full == ()
    exact, rounded = (dequantized(folder) if form else stock(folder) for _ in range(2))
    for name, weight in rounded.named_parameters():
        has_four_bits = form in ("mxfp4", "int4") and weight.ndim == 3
        if name.removesuffix(".weight").endswith("proj") and not has_four_bits:
            weight.data = quantize(weight.data, NAMED_FORMATS[narrow]).decode(torch.float32)
    adapt, trained = import_peft().PeftModel.from_pretrained, moe_train.load_model(run, merge=True)
    assert (logits_of(rounded) - logits_of(trained)).abs().max() > 0.01
    assert_same_logits(adapt(rounded, "adapter"), trained, 1e-4)
    assert (logits_of(adapt(exact, "adapter")) - logits_of(trained)).abs().max() > 0.01


@pytest.mark.matrix
def test_a_wrapper_with_stacks_in_fp8_exports_whole_with_its_unused_head(tuning):
    text = SIZES | MOE["qwen3_moe"] | {"moe_intermediate_size": 12, "tie_word_embeddings": False}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained("plain")
    named_tokenizer("bytes").save_pretrained("plain")
    tensors = load_file(path := "plain/model.safetensors") | {
        "mtp.up_proj.weight": torch.randn(6, 8)
    }
    save_file(tensors, path)
    quantized.as_fp8("plain", "fp8", (4, 4), pattern=r"proj(\.weight)?$(?<!embed\.proj\.weight)")
    run = moe_train.train(None, *tuning, "model.pretrained=fp8", "optim.lr=0", "train.steps=1")
    moe_train.export(run.dir, "out")
    assert "quantization_config" not in Path("out/config.json").read_text()
    exported, source = load_file("out/model.safetensors"), load_file("fp8/model.safetensors")
    assert exported.keys() == tensors.keys()
    for key, tensor in exported.items():
        scales = source.get(f"{key}_scale_inv")
        factor = 1 if scales is None else quantized.spread(scales, (4, 4), tensor.shape)
        assert tensor.equal(source[key].float() * factor), key


def changed(form, tensors=lambda _, tensor: tensor, **settings):
    """A copy. `tensors` gives what replaces each one, or None."""

    def pack(key, tensor):
        return {} if (new := tensors(key, tensor)) is None else {key: new}

    old = json.loads((published(form) / "config.json").read_text())["quantization_config"]
    return quantized.rewritten(published(form), "base", "", pack, old | settings)


def without(end):
    return {"tensors": lambda key, tensor: None if key.endswith(end) else tensor}


def cast(end, dtype):
    return {"tensors": lambda key, tensor: tensor.to(dtype) if key.endswith(end) else tensor}


def widened(end):
    return {"tensors": lambda key, t: torch.cat([t, t, t], -1) if key.endswith(end) else t}


@pytest.mark.parametrize(
    ("form", "changes", "cause"),
    [
        ("fp8", {"quant_method": "gptq"}, "quantised with gptq, which cannot be read"),
        ("fp8", {"quant_method": None}, "quantised with no quant_method"),
        ("fp8", {"weight_block_size": [0, 4]}, "weight_block_size must be"),
        ("fp8", without("q_proj.weight_scale_inv"), "q_proj.weight_scale_inv is missing"),
        ("fp8", widened("q_proj.weight_scale_inv"), r"scales of \[4, 6\] do not cover"),
        ("mxfp4", without("down_proj_scales"), "down_proj_scales is missing"),
        ("mxfp4", widened("down_proj_scales"), "down_proj_blocks is .* do not cover"),
        ("int4", without("up_proj.weight_scale"), "up_proj.weight_scale is missing"),
        ("mxfp4", cast("_blocks", torch.int16), "proj_blocks is in I16, and not in bytes"),
        ("fp8", cast("_scale_inv", torch.int32), "weight_scale_inv is in I32, which no scales are"),
        ("int4", widened("up_proj.weight_scale"), r"weight_packed is \[64, 8\], which scales of"),
        ("int4_zeros", without("zero_point"), "weight_zero_point is missing"),
        ("int4_zeros", widened("zero_point"), r"weight_zero_point is \[8, 6\] in I32, unlike its"),
        ("int3", without("weight_shape"), "its weight_shape is missing"),
        ("nvfp4", without("global_scale"), "weight_global_scale is missing"),
        ("nvfp4", widened("global_scale"), "weight_global_scale must be one number"),
        ("int4", {"format": "marlin-24"}, "the format marlin-24 is not supported"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask is not"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is not"),
        ("int4", {"config_groups": {}}, "does not say how model.layers.1.mlp.experts"),
        ("int4", {"config_groups": 3}, "config_groups Input should be a valid dict"),
        ("int4", cast("_packed", torch.int64), "Expected torch.int32"),
    ],
)
def test_files_that_cannot_be_read_are_refused_with_the_cause(form, changes, cause):
    with pytest.raises(UserError, match=cause):
        loaded(changed(form, **changes))


def test_a_file_that_is_cut_short_is_refused_before_training(tuning):
    last = max(changed("mxfp4").glob("*.safetensors"))
    os.truncate(last, last.stat().st_size - 1)
    with pytest.raises(UserError, match=rf"{last.name} is damaged .* fetch it again"):
        moe_train.train(None, *tuning, *LORA, "model.pretrained=base", "run.dir=run")


def test_columns_that_are_reordered_are_refused():
    module = "attention.weight"
    tensors = {f"{module}_{part}": torch.ones(1, 1) for part in ("packed", "scale", "g_idx")}
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 8}}}
    weights = alone(
        tensors, quant_method="compressed-tensors", format="pack-quantized", config_groups=groups
    )
    with pytest.raises(UserError, match=r"attention has its columns reordered \(g_idx\)"):
        weights.read(module)


def test_a_group_may_be_the_name_of_a_preset():
    base = changed("nvfp4", config_groups={"NVFP4A16": ["Linear"]})
    assert_same_logits(loaded(base), loaded(published("nvfp4")), 0)


def test_only_layouts_that_no_format_describes_need_the_compressed_extra(monkeypatch):
    usual, unusual = published("int4"), published("int3")
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert logits_of(loaded(usual)).isfinite().all()
    with pytest.raises(UserError, match=r"^this needs the compressed extra"):
        loaded(unusual)


def with_one_scale_a_matrix(settings):
    """As AutoFP8 and ModelOpt name them. Also gives the model that the codes stand for."""
    source = saved("mixtral")

    def pack(key, weight):
        scale, module = weight.abs().max() / 448, key.removesuffix(".weight")
        codes = (weight / scale).to(torch.float8_e4m3fn)
        unused = {f"{module}.input_scale": torch.ones(()), f"{module}.k_scale": torch.ones(())}
        return {key: codes, f"{key}_scale": scale, **unused}

    def rounded(key, weight):
        packed = pack(key, weight)
        return {key: packed[key].float() * packed[f"{key}_scale"]}

    pattern = r"(proj|w\d)\.weight$"
    plain = quantized.rewritten(source, "plain", pattern, rounded, None)
    return quantized.rewritten(source, "base", pattern, pack, settings), plain


def test_fp8_scales_may_be_named_weight_scale_and_input_scale():
    base, plain = with_one_scale_a_matrix({"quant_method": "fp8", "activation_scheme": "static"})
    assert weights_of(base).stored.keys() == weights_of(plain).stored.keys()
    assert_same_logits(loaded(base), loaded(plain), 0)


def test_fp8_codes_without_a_quantization_config_are_refused(tuning):
    base, _ = with_one_scale_a_matrix(None)
    (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    for use in (loaded, lambda base: moe_train.train(None, *tuning, f"model.pretrained={base}")):
        with pytest.raises(UserError, match=r"q_proj.weight quantised as F8_E4M3, but no quant"):
            use(base)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e5m2])
def test_codes_that_the_model_s_own_format_does_not_claim_are_refused(dtype):
    base = changed("mxfp4", lambda key, t: t.to(dtype) if key.endswith("o_proj.weight") else t)
    with pytest.raises(UserError, match=r"o_proj.weight quantised as"):
        loaded(base)


@pytest.mark.parametrize("trusted", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_kimi_k2_trains_as_the_deepseek_v3_that_it_is(trusted, tuning):
    base = quantized.as_fp8(saved("deepseek_v3"), "base", (4, 4))
    expected = loaded(base)
    code = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "old.Model"}
    settings = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(settings | {"model_type": "kimi_k2", "auto_map": code})
    )
    (base / "settings.py").write_text(
        "import transformers\nclass Config(transformers.PreTrainedConfig): ...\n"
    )
    (base / "old.py").write_text("from transformers import what_it_no_longer_has\n")
    own = "model.pretrained=base", f"model.trust_remote_code={trusted}", "optim.lr=0"
    run = moe_train.train(None, *tuning, *own, "train.steps=1")
    moe_train.export(run.dir, "out")
    assert_same_logits(stock("out"), expected)
