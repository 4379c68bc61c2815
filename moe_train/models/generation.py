"""Samples text from a model."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase


def continue_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    *,
    max_new_tokens: int,
    min_new_tokens: int = 0,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    device: torch.device | None = None,  # of the inputs. A sharded parameter's may be another
) -> str:
    """The text that follows the prompt's tokens. Temperature 0 is greedy."""
    device = device or model.device
    ids = torch.tensor([prompt], device=device)
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            do_sample=bool(temperature),
            use_cache=True,
            **sampling,
        )
    # Decoded together, since a tokenizer may drop the space that begins a text.
    before, after = tokenizer.batch_decode([ids[0], output[0]], skip_special_tokens=True)
    return str(after[len(before) :])
