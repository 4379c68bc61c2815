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
