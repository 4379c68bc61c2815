"""Draws tokens from a model."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, TopPLogitsWarper


class Sampling(NamedTuple):
    max_new_tokens: int
    device: torch.device  # of the inputs. A sharded parameter's may be another
    min_new_tokens: int = 0
    temperature: float = 0.8  # 0 is greedy
    top_p: float = 0.95
    seed: int = 0


def extend_causally(model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
    ids, temperature = torch.tensor([prompt], device=sampling.device), sampling.temperature
    options = {"temperature": temperature, "top_p": sampling.top_p, "top_k": 0}
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=sampling.max_new_tokens,
        min_new_tokens=sampling.min_new_tokens,
        do_sample=bool(temperature),
        use_cache=True,
        **(options if temperature else {}),
    )
    extended: list[int] = output[0].tolist()
    return extended


def draw(logits: Tensor, alphabet: tuple[int, int], sampling: Sampling) -> Tensor:
    """[T, V] -> [T] ids, from the alphabet's first up to its second."""
    logits = logits[:, slice(*alphabet)].float()
    if not sampling.temperature:
        return alphabet[0] + logits.argmax(1)
    kept = TopPLogitsWarper(sampling.top_p)(None, logits / sampling.temperature)
    return alphabet[0] + torch.multinomial(kept.softmax(1), 1)[:, 0]
