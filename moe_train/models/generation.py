"""Samples text from a model."""

import torch
from transformers import PreTrainedTokenizerBase

from moe_train.data.tokenizer import boundary_ids, encode
from moe_train.models.routed_lm import RoutedForCausalLM


def continue_text(
    model: RoutedForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    max_new_tokens: int,
    min_new_tokens: int = 0,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> str:
    """The prompt, read as the start of a document, and what follows. Temperature 0 is greedy."""
    device = model.model.rotary_emb.inv_freq.device  # a sharded parameter's may be another
    ids = torch.tensor([[boundary_ids(tokenizer)[0], *encode(tokenizer, [prompt])[0]]]).to(device)
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            do_sample=bool(temperature),
            **sampling,
        )
    # Decoded together, since a tokenizer may drop the space that begins a text.
    before, after = tokenizer.batch_decode([ids[0], output[0]], skip_special_tokens=True)
    return prompt + str(after[len(before) :])
