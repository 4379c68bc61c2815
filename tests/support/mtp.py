"""Tiny checkpoints with multi-token prediction heads, and what stock transformers makes of them."""

import functools
import os
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from moe_train.data.tokenizer import named_tokenizer
from moe_train.loading.opening import open_run
from moe_train.models.mtp.heads import is_of_heads
from tests.support.families import MOE, SIZES

_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "initializer_range": 0.1,  # at 0.2, rounding alone moves the delta rule's gradients by 3e-5
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
_SETTINGS = {"qwen3_next": _HYBRID, "deepseek_v3": MOE["deepseek_v3"]}
# How the published files name a head's block, and the head's other parts.
_LAYOUTS = {
    "qwen3_next": (
        "mtp.layers.0.",
        ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"],
    ),
    "deepseek_v3": (
        "model.layers.2.",
        [f"model.layers.2.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm")],
    ),
}


@functools.cache
def checkpoint(family="qwen3_next", has_head=True, **changes):
    """Its folder, with the byte tokenizer. Tests must copy it before they change it."""
    settings = SIZES | _SETTINGS[family] | changes
    name = "-".join(map(str, [family, has_head, *changes.values()]))
    folder = Path(os.environ["MOE_TRAIN_CACHE"], "mtp", name)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        if has_head:
            _add_head(folder / "model.safetensors", family, config.hidden_size)
    named_tokenizer("bytes").save_pretrained(folder)
    return folder


def _add_head(path, family, width):
    """Its block is like the model's last, with other values."""
    tensors = load_file(path)
    block, (projection, *norms) = _LAYOUTS[family]
    for key, tensor in list(tensors.items()):
        if key.startswith("model.layers.1."):
            noisy = tensor + 0.1 * torch.randn_like(tensor)
            tensors[key.replace("model.layers.1.", block)] = noisy
    tensors[f"{projection}.weight"] = 0.2 * torch.randn(width, 2 * width)
    for norm in norms:
        tensors[f"{norm}.weight"] = tensors["model.norm.weight"] + 0.1 * torch.randn(width)
    if family == "deepseek_v3":
        tensors[f"{block}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{block}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, path, {"format": "pt"})


def head_tensors(folder):
    """Those in a folder's files, of a model with two blocks."""
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors |= load_file(path)
    return {key: x for key, x in tensors.items() if re.match(r"mtp\.|model\.layers\.[2-9]\.", key)}


def run_heads(run):
    """The heads' tensors in a run or a checkpoint, with any adapters apart."""
    source = open_run(run).with_heads()
    return {name: source.read(name) for name in source.names if is_of_heads(name)}


def for_drafting(model, pattern=None):
    """A loaded model, with what transformers needs to be told to find its heads."""
    if pattern:
        model._keys_to_ignore_on_load_unexpected = [pattern]
    text = model.config.get_text_config()
    if text.model_type == "qwen3_next" and not hasattr(text, "num_mtp_layers"):
        text.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    return model


@torch.no_grad()
def stock_losses(model, documents):
    """Each head's summed loss and its count, from transformers' own, a document at a time.

    A document is its input ids and their labels, which are not shifted.
    """
    heads = MtpModel.from_pretrained(model).eval()
    options = {"output_hidden_states": True, "use_cache": False}
    if hasattr(model.get_decoder(), "hyper_connection_mixer"):
        options["tie_last_hidden_states"] = False
    sums, counts = torch.zeros(2, len(heads.layers))
    for ids, labels in documents:
        hidden = model(input_ids=ids[None, :-1], **options).hidden_states[-1]
        for depth in range(min(len(heads.layers), len(ids) - 2)):
            positions = torch.arange(depth + 1, len(ids) - 1)[None]
            inputs = ids[None, depth + 1 : -1]
            hidden = heads.forward_layer(depth, hidden[:, :-1], positions, None, input_ids=inputs)
            targets = labels[None, depth + 2 :]
            sums[depth] += heads.loss_function(
                heads._project_to_logits(hidden),
                None,
                vocab_size=heads._project_to_logits(hidden[:, :1]).shape[-1],
                shift_labels=targets,
                num_items_in_batch=1,
            )
            counts[depth] += (targets != -100).sum()
    return sums, counts


def accepted_share(model, prompts, new_tokens=40, do_sample=False):
    """The drafts that `generate(use_mtp=True)` accepts, for each pass of the main model."""
    passes = []
    written = 0
    with model.get_decoder().register_forward_hook(lambda *_: passes.append(1)):
        for prompt in prompts:
            options = {"max_new_tokens": new_tokens, "do_sample": do_sample, "eos_token_id": None}
            output = model.generate(torch.tensor([prompt]), use_mtp=True, **options)
            written += output.shape[1] - len(prompt)
    # The first pass of each prompt has no draft, and every pass gives one token of its own.
    return (written - len(passes)) / (len(passes) - len(prompts))
