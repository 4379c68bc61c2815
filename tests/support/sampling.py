"""What any sampled completion must agree with: transformers, one sequence at a time."""

from unittest.mock import patch

import torch

from moe_train.models.generation import Sampling
from moe_train.sampling import batches, replay, sampler
from moe_train.sampling.records import Prompt
from moe_train.sampling.sampler import sample

CPU = torch.device("cpu")
GREEDY = Sampling(10, CPU, temperature=0, logprobs=True)


def mixed_prompts(lengths=(13, 1, 5, 2, 21, 5, 6), vocabulary=50):
    """Each has its own limit, so that slots come free at different times. Some have two samples."""
    generator = torch.Generator().manual_seed(0)
    return [
        Prompt(
            row,
            torch.randint(1, vocabulary, (length,), generator=generator).tolist(),
            samples=1 + (row % 3 == 2),
            max_new_tokens=3 + 4 * row % 9,
        )
        for row, length in enumerate(lengths)
    ]


def sampled_by_key(model, prompts, sampling, **options):
    completions = list(sample(model, prompts, sampling, **options))
    by_key = {(each.row, each.number): each for each in completions}
    assert len(by_key) == len(completions)
    return by_key


def ids_by_key(model, prompts, sampling, **options):
    completions = sampled_by_key(model, prompts, sampling, **options)
    return {key: each.ids for key, each in completions.items()}


@torch.no_grad()
def full_pass_logprobs(model, prompt, ids, temperature=1):
    logits = model(input_ids=torch.tensor([prompt + ids[:-1]]), use_cache=False).logits
    logprobs = (logits[0, len(prompt) - 1 :] / temperature).log_softmax(1)
    return logprobs[range(len(ids)), ids]


def assert_greedy_as_transformers(model, reference, prompts=None):
    """Small limits make a prompt take two passes, the cache grow, and steps be replayed."""
    prompts = prompts or mixed_prompts()
    with (
        patch.object(sampler, "_CPU_PREFILL_TOKENS", 16),
        patch.object(batches, "_HEADROOM", 4),
        patch.multiple(replay, EAGER_STEPS=1, _PAYING_STEPS=0),
    ):
        completions = sampled_by_key(model, prompts, GREEDY, slots=4)
    assert len(completions) == sum(prompt.samples for prompt in prompts)
    for prompt in prompts:
        ids = torch.tensor([prompt.ids])
        expected = reference.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=prompt.max_new_tokens,
            do_sample=False,
            eos_token_id=None,
        )[0, len(prompt.ids) :].tolist()
        for number in range(prompt.samples):
            assert completions[prompt.row, number].ids == expected, f"row {prompt.row}"
        actual = torch.tensor(completions[prompt.row, 0].logprobs)
        logprobs = full_pass_logprobs(reference, prompt.ids, expected)
        torch.testing.assert_close(actual, logprobs, rtol=0, atol=1e-5)
