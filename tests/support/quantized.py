"""Turns a transformers folder into the quantised forms in which models are published."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MATRICES = r"layers\..*proj.*\.weight$"
EXPERTS = r"\.experts\.\d+\..*weight$"
PROJECTIONS = r"layers\..*(proj|put_linear)\.weight$"  # with Granite's stacks


def rewritten(source, folder, pattern, pack, settings):
    """`pack` gives the tensors that replace each one whose name matches."""
    folder = Path(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*")))
    files = {}
    for path in sorted(Path(source).glob("*.safetensors")):
        tensors = {}
        for key, tensor in load_file(path).items():
            tensors |= pack(key, tensor) if re.search(pattern, key) else {key: tensor}
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, folder / path.name, {"format": "pt"})
        files |= dict.fromkeys(tensors, path.name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def fp8_blocks(weight, block):
    """Codes and scales. The blocks at the edges may be cut short, as DeepSeek's are."""
    *stack, height, width = weight.shape
    sizes = weight.float().abs().reshape(-1, height, width)
    scales = torch.nn.functional.max_pool2d(sizes, block, ceil_mode=True) / 448
    scales = scales.view(*stack, *scales.shape[1:])
    codes = weight / spread(scales, block, weight.shape)
    return codes.clamp(-448, 448).to(torch.float8_e4m3fn), scales


def spread(scales, block, shape):
    every = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return every[..., : shape[-2], : shape[-1]]


def fp4_blocks(weight):
    """Bytes of two codes, [..., groups, 16], and each group's exponent plus 127."""
    groups = weight.float().contiguous().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    sizes = groups.abs() / exponents.exp2()[..., None]
    codes = torch.bucketize(sizes, (FP4[1:] + FP4[:-1]) / 2, out_int32=True).byte()
    codes += 8 * (groups < 0).byte()
    return codes[..., ::2] + 16 * codes[..., 1::2], (exponents + 127).byte()


def as_fp8(source, folder, block=(16, 32), pattern=MATRICES):
    def pack(key, weight):
        return dict(zip((key, f"{key}_scale_inv"), fp8_blocks(weight, block), strict=True))

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
    return rewritten(source, folder, pattern, pack, settings | {"activation_scheme": "dynamic"})


def as_fp8_with_fp4_experts(source, folder):
    """As DeepSeek-V4, whose scales are powers of two, and named `scale`."""

    def pack(key, weight):
        if re.search(EXPERTS, key):
            codes, exponents = fp4_blocks(weight)
            codes, scales = codes.flatten(-2).view(torch.int8), exponents.view(torch.float8_e8m0fnu)
        else:
            codes, scales = fp8_blocks(weight, (16, 16))
            scales = scales.to(torch.float8_e8m0fnu)
        return {key: codes, key.removesuffix("weight") + "scale": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}
    return rewritten(source, folder, MATRICES, pack, settings)


def as_mxfp8(source, folder):
    def pack(key, weight):
        codes, scales = fp8_blocks(weight, (1, 32))
        return {key: codes, f"{key}_scale_inv": (scales.log2().round() + 127).byte()}

    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    return rewritten(source, folder, MATRICES, pack, settings)


def as_mxfp4(source, folder):
    def pack(key, stack):
        blocks, scales = map(torch.stack, zip(*map(fp4_blocks, stack.mT), strict=True))
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    return rewritten(source, folder, r"experts\.\w+_proj$", pack, {"quant_method": "mxfp4"})


def as_int4(source, folder):
    """As Kimi-K2-Thinking: the routed experts alone, with a scale for each 32 weights."""

    def pack(key, weight):
        groups = weight.float().unflatten(-1, (-1, 32))
        scales = (groups.abs().amax(-1) / 7).to(weight.dtype)
        codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(-2).add(8).byte()
        return {
            f"{key}_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int32),
            f"{key}_scale": scales,
            f"{key}_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"],
    }
    return rewritten(source, folder, EXPERTS, pack, settings)


def as_compressed(source, folder, scheme, pattern=PROJECTIONS, **changes):
    """By compressed-tensors' own code, in a preset scheme whose weights have those changes.

    A whole stack, such as Granite's, is compressed expert by expert, and its parts are stacked.
    """
    import compressed_tensors as library
    from compressed_tensors.compressors.format import infer_module_format

    scheme = library.quantization.preset_name_to_scheme(scheme, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    form = infer_module_format(torch.nn.Linear, scheme).value
    compressor = library.BaseCompressor.get_value_from_registry(form)

    def pack(key, weight):
        matrices = weight.view(-1, *weight.shape[-2:])
        experts = [
            compressor.compress(_observed(each, scheme.weights), scheme) for each in matrices
        ]
        parts = {name: torch.stack([each[name] for each in experts]) for name in experts[0]}
        parts = parts if weight.ndim == 3 else experts[0]
        if "weight_shape" in parts:
            parts["weight_shape"] = torch.tensor(weight.shape)
        return {key.removesuffix("weight") + name: part for name, part in parts.items()}

    settings = library.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=form,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return rewritten(source, folder, pattern, pack, json.loads(settings.model_dump_json()))


def _observed(matrix, arguments):
    """The matrix with the scales that its extremes give, as llm-compressor finds them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    height, width = matrix.shape
    rows = height if arguments.strategy == "tensor" else 1
    block = arguments.block_structure or (rows, arguments.group_size or width)
    least, most = (
        sign * torch.nn.functional.max_pool2d(sign * matrix[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    parts = {"weight": matrix}
    if arguments.strategy == "tensor_group":
        parts["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
    if arguments.strategy == "tensor":
        least, most = least.view(1), most.view(1)
    scales, zeros = calculate_qparams(least, most, arguments, parts.get("weight_global_scale"))
    return parts | {"weight_scale": scales, "weight_zero_point": zeros}


def decompressed(source, folder):
    """A plain copy of what `as_compressed` wrote, again by the library's own code."""
    import compressed_tensors as library

    settings = json.loads(Path(source, "config.json").read_text())["quantization_config"]
    settings = library.QuantizationConfig.model_validate(settings)
    [scheme] = settings.config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(settings.format)
    stored = {}
    for path in Path(source).glob("*.safetensors"):
        stored |= load_file(path)

    def unpack(key, scales):
        module, _, name = key.rpartition(".")
        if name != "weight_scale":
            return {} if f"{module}.weight_scale" in stored else {key: scales}
        names = compressor.compression_param_names(scheme)
        parts = {name: stored[f"{module}.{name}"] for name in names if name.startswith("weight")}
        if parts.get("weight_packed", parts.get("weight")).ndim == 2:
            return {f"{module}.weight": compressor.decompress(parts, scheme)["weight"]}
        experts = [
            {name: x[1:] if name == "weight_shape" else x[expert] for name, x in parts.items()}
            for expert in range(len(scales))
        ]
        weights = [compressor.decompress(each, scheme)["weight"] for each in experts]
        return {f"{module}.weight": torch.stack(weights)}

    return rewritten(source, folder, "", unpack, None)
