"""Draws each sample's next token, in the one wait of a decoding step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.errors import UserError
from moe_train.models.generation import Sampling, draw_by_keys
from moe_train.sampling.forward import upload
from moe_train.sampling.records import Sample
from moe_train.seeds import derive_seed


class LogitsNotFinite(UserError):
    """No token can be drawn. A run that samples takes it for a sign that it has diverged."""


class Drawn(NamedTuple):
    token: int
    logprob: float  # 0 unless log-probabilities are wanted


def draw_next(samples: list[Sample], logits: Tensor, sampling: Sampling) -> list[Drawn]:
    """Return a token for each sample, from its row of the logits."""
    logits = logits.float()
    keys = [derive_seed(sampling.seed, s.prompt.row, s.number, len(s.ids)) for s in samples]
    allowed = _without_early_stops(samples, logits, sampling)
    tokens = draw_by_keys(allowed, upload(keys, sampling.device), sampling)
    logprobs = logits.amax(1) * 0  # NaN, where any logit is NaN or too large
    if sampling.logprobs:
        scaled = logits / (sampling.temperature or 1)
        logprobs += scaled.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    pairs = torch.stack([tokens.double(), logprobs.double()], 1).tolist()
    for sample, (_, logprob) in zip(samples, pairs, strict=True):
        if math.isnan(logprob):
            raise LogitsNotFinite(
                f"the model's logits for row {sample.prompt.row} are not finite: its weights have "
                "diverged, or its activations overflow; try an earlier checkpoint, or fp32"
            )
    return [Drawn(int(token), logprob) for token, logprob in pairs]


def _without_early_stops(samples: list[Sample], logits: Tensor, sampling: Sampling) -> Tensor:
    """Return logits that give the stop tokens no chance in samples that are still too short."""
    short = [row for row, sample in enumerate(samples) if len(sample.ids) < sampling.min_new_tokens]
    stop_ids = [token for token in sampling.stop_ids if token < logits.shape[1]]
    if not (short and stop_ids):
        return logits
    places = upload(short, sampling.device)[:, None], upload(stop_ids, sampling.device)
    return logits.index_put(places, logits.new_full((), -math.inf))
