"""Compares replayed decoding with eager decoding."""

import math
from unittest.mock import patch

import torch

from moe_train.sampling import replay
from moe_train.sampling.records import Prompt
from tests.support.sampling import sampled_by_key


def counted_replays():
    """Return a context that gives a mock, which is called for each replayed step."""
    take = replay.Replays._replay
    return patch.object(replay.Replays, "_replay", autospec=True, side_effect=take)


def assert_replayed_as_eager(model, sampling):
    """A waiting prompt takes over a slot, so a prefill comes between two replays."""
    eager_steps = replay.EAGER_STEPS + 2
    sampling = sampling._replace(max_new_tokens=1 + eager_steps + 6)
    prompts = [
        Prompt(0, [5, 9, 3]),
        Prompt(1, [7], max_new_tokens=1 + eager_steps + 2),
        Prompt(2, [8, 2], max_new_tokens=5),
    ]
    with counted_replays() as replays, patch.object(replay, "_PAYING_STEPS", 0):
        actual = sampled_by_key(model, prompts, sampling, slots=2)
    assert replays.call_count == 6
    with patch.object(replay, "EAGER_STEPS", math.inf):
        expected = sampled_by_key(model, prompts, sampling, slots=2)
    for key, completion in expected.items():
        assert actual[key].ids == completion.ids
        torch.testing.assert_close(actual[key].logprobs, completion.logprobs)
        torch.testing.assert_close(actual[key].routes, completion.routes)
