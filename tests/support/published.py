"""Tiny models in each published format, and what transformers makes of their files."""

import functools
import os
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.support import quantized
from tests.support.families import saved


def _compressed(scheme, **changes):
    return partial(quantized.as_compressed, scheme=scheme, **changes)


PUBLISHED = {
    "fp8": (quantized.as_fp8, "qwen3_moe"),
    "mxfp4": (quantized.as_mxfp4, "gpt_oss"),
    "int4": (quantized.as_int4, "glm4_moe"),
    "fp8_fp4": (quantized.as_fp8_with_fp4_experts, "qwen3_moe"),
    "mxfp8": (quantized.as_mxfp8, "qwen3_moe"),
}
# transformers misreads some of these experts, so compressed-tensors decompresses the files for it.
COMPRESSED = {
    "int4_zeros": (_compressed("W4A16_ASYM", group_size=32), "qwen3_moe"),
    "int4_stacks": (_compressed("W4A16_ASYM", group_size=32), "granitemoe"),
    "int8_words": (
        _compressed("W8A16", symmetric=False, strategy="channel", group_size=None),
        "qwen3_moe",
    ),
    "int8": (_compressed("W8A8"), "qwen3_moe"),
    "fp8_matrix": (_compressed("FP8"), "qwen3_moe"),
    "fp8_blocks": (_compressed("FP8_BLOCK", block_structure=[24, 48]), "qwen3_moe"),
    "fp8_stacks": (_compressed("FP8_DYNAMIC"), "granitemoe"),
    "nvfp4": (_compressed("NVFP4A16"), "qwen3_moe"),
    "nvfp4_stacks": (_compressed("NVFP4A16"), "granitemoe"),
    "mxfp4_experts": (_compressed("MXFP4A16"), "qwen3_moe"),
    "int3": (_compressed("W3A16", group_size=32), "qwen3_moe"),  # which no `Format` describes
}


def published(form, dtype=torch.bfloat16):
    write, family = (PUBLISHED | COMPRESSED)[form]
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "quantized", f"{form}-{dtype}")
    return folder if folder.exists() else write(saved(family, dtype, wide=True), folder)


def dequantized(folder):
    """By transformers alone, into the config's dtype, and then widened."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config:
        config.quantization_config["dequantize"] = True
    else:
        del config.quantization_config
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return in_fp32(model)


def reference(form):
    """A new transformers model, in fp32, of a published one's dequantised files."""
    return dequantized(_decompressed(form) if form in COMPRESSED else published(form))


@functools.cache
def _decompressed(form):
    return quantized.decompressed(published(form), published(form).with_name(f"{form}-plain"))


def in_fp32(model):
    for parameter in model.parameters():  # `float` is refused for a model that was quantised
        parameter.data = parameter.data.float()
    return model
