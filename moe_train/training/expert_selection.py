"""`train.select_experts`: which experts the training data uses most, in the starting model."""

import logging
import os

import torch
from torch import Tensor

from moe_train.analysis.survey import kept_apart, survey
from moe_train.config.batching import Batching
from moe_train.config.workload import Workload
from moe_train.data.corpus import Corpus
from moe_train.data.sampler import Sampler
from moe_train.engines.distributed.ranks import join_ranks
from moe_train.errors import UserError
from moe_train.loading.frozen_model import collect_dropped, frozen_model
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.training.setup.reference import Grown, starting_model

logger = logging.getLogger(__name__)

_STEPS, _MOST_TOKENS, _AT_ONCE = 8, 2**17, 2**13


def select_experts(
    workload: Workload, corpus: Corpus, device: torch.device
) -> dict[int, list[int]]:
    """By block, as the first rank finds them: another's rounding could tip a near tie.

    Every rank runs the survey, so that none waits for longer than `run.timeout` meanwhile.
    """
    selected = _most_used(workload, corpus, device)
    is_launched = workload.layout.ranks > 1 and "RANK" in os.environ  # `verify` plans without ranks
    if not is_launched:
        return selected
    with join_ranks(workload.layout, workload.config.run.timeout) as ranks:
        return ranks.on_first(lambda: selected)


def _most_used(workload: Workload, corpus: Corpus, device: torch.device) -> dict[int, list[int]]:
    """The sample is the first steps' sequences, and so the same under every strategy."""
    config = workload.config.at(1)
    rows, length, share = config.train.batch_size, config.data.seq_len, config.train.select_experts
    model = frozen_model(Grown(starting_model(config), corpus.tokenizer), device, may_stream=True)
    if not moe_layers(model):
        raise UserError("train.select_experts needs a model that starts with experts")
    at_once = Batching(1, min(rows, max(1, _AT_ONCE // length)), 1)
    sampler = Sampler(corpus.train, config.data, at_once, config.run.seed)
    count = min(sampler.rows, _STEPS * rows, max(1, _MOST_TOKENS // length))
    logger.info("selecting experts on %d sequences of the training data", count)
    found = survey(model, kept_apart(model, sampler.batches(range(count))))
    del model
    collect_dropped()
    assert share
    layers = found.layers.items()
    return {block: fewest(layer.by_expert(layer.weights), share) for block, layer in layers}


def fewest(weights: Tensor, share: float) -> list[int]:
    """The numbers of the fewest that together have that share of the total. At least one."""
    ordered, numbers = weights.sort(descending=True, stable=True)
    carried = ordered.cumsum(0)
    return sorted(numbers[: 1 + int((carried < share * carried[-1]).sum())].tolist())
