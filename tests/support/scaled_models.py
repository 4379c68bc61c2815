"""Models with the proportions of published ones, at a width at which memory can be measured."""

import os
from functools import partial
from pathlib import Path

import transformers

from moe_train.data.tokenizer import named_tokenizer
from tests.support import quantized
from tests.support.text import write_corpus

_COMMON = {
    "vocab_size": 300,
    "num_hidden_layers": 4,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
SHAPES = {
    "qwen3_moe": {
        **{"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64},
        **{"num_experts": 16, "moe_intermediate_size": 256},
    },
    "gpt_oss": {
        **{"hidden_size": 192, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64},
        **{"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 192},
    },
    "glm4_moe": {
        **{"hidden_size": 128, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32},
        **{"n_routed_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
        **{"intermediate_size": 384, "vocab_size": 2048, "num_hidden_layers": 5},
    },
    "olmoe": {
        **{"hidden_size": 128, "num_attention_heads": 2},
        **{"num_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 64},
    },
}
FORMATS = {
    "fp8": partial(quantized.as_fp8, block=(128, 128)),
    "mxfp4": quantized.as_mxfp4,
    "int4": quantized.as_int4,
}


def scaled(family, form=None):
    """Return the folder of a random model, in bf16 or in a published format."""
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "scaled", f"{family}-{form or 'bf16'}")
    if folder.exists():
        return folder
    if form:
        return FORMATS[form](scaled(family), folder)
    config = transformers.AutoConfig.for_model(family, **_COMMON | SHAPES[family])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    named_tokenizer("bytes").save_pretrained(folder)
    return folder


def short_data(folder):
    """Return the overrides for two sequences a step, and for a validation of a single pass."""
    (folder / "val.txt").write_text("Validate.")
    corpus = write_corpus(folder / "corpus.jsonl")
    return f"data.train={corpus}", f"data.val={folder / 'val.txt'}", "train.batch_size=2"
