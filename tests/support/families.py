"""Tiny models of transformers' own families, saved as they would be on the hub."""

import functools
import json
import os
import shutil
from pathlib import Path

import torch
import transformers

from moe_train.data.tokenizer import named_tokenizer

SIZES = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_FINE = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
_GROUPED = {
    **_FINE,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MOE = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**_FINE, "num_experts": 4, "shared_expert_intermediate_size": 4},
    "qwen3_moe": {**_FINE, "num_experts": 4, "head_dim": 8, "tie_word_embeddings": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 3.0, "residual_multiplier": 0.5},
    "deepseek_v3": {**_GROUPED, **_LATENT, "v_head_dim": 8, "num_key_value_heads": 2},
    "glm4_moe": {**_GROUPED, "head_dim": 8},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
}
UPCYCLED = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
}
OTHERS = {
    "olmo2": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 3,
        "attention_bias": True,
    },
    "llama_deep": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 3,
        "attention_bias": True,
    },
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "phimoe": {"num_local_experts": 4},
    "ernie4_5_moe": {
        "moe_intermediate_size": 8,
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_layer_start_index": 1,
        "hidden_act": "mish",  # which the fused op lacks
    },
    "afmoe": {**_FINE, "num_experts": 4, "head_dim": 8, "num_dense_layers": 1},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 24},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@functools.cache
def saved(family, dtype=torch.float32, wide=False):
    """Its folder, with the byte tokenizer. Tests must copy it before they change it.

    A `wide` one can be quantised to nf4.
    """
    settings = SIZES | (MOE | UPCYCLED | OTHERS)[family]
    if wide:
        settings |= {key: 64 for key in settings if "intermediate" in key or key == "hidden_size"}
        settings |= {"head_dim": 32, "initializer_range": 0.1}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family.removesuffix("_deep"), **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 or name.endswith("bias"):  # or a lost one would go unseen
                tensor += 0.1 * torch.randn_like(tensor)
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "families", f"{dtype}-{wide}", family)
    model.to(dtype).save_pretrained(folder, max_shard_size="20KB")
    named_tokenizer("bytes").save_pretrained(folder)
    return folder


@functools.cache
def roomy(family):
    """A copy of a saved model that takes 1,000 tokens."""
    folder = shutil.copytree(saved(family), saved(family).parents[1] / "roomy" / family)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 1000}))
    return folder


@functools.cache
def saved_encoder():
    config = transformers.BertConfig(
        vocab_size=260,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=1.0,
    )
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "families", "encoder")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    named_tokenizer("bytes").save_pretrained(folder)
    return folder


def gated(family="olmo2", settings=""):
    """Overrides for gates between its heads, which start half open."""
    own = f"kind: heads, encoder: {saved_encoder()}, prefix: 6, init_logit: 0, rank: 3"
    return (
        f"model.pretrained={saved(family)}",
        f"model.connections={{{own}}}",
        f"model.connections={{{settings}}}",
        "model.init_std=0.3",
    )


def stock(folder):
    options = {"experts_implementation": "eager", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(240).view(12, 20) * 7 % 251, use_cache=False).logits


def assert_same_logits(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(logits_of(actual), logits_of(expected), rtol=0, atol=tolerance)
