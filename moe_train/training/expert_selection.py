"""`train.select_experts`: which experts the training data uses most, in the starting model."""

import logging

from torch import Tensor

from moe_train.analysis.survey import kept_apart, survey
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.batching import Batching
from moe_train.config.schema import Config
from moe_train.data.corpus import Corpus
from moe_train.data.sampler import Sampler
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.loading.materialization import collect_dropped, materialize
from moe_train.loading.placement import Placement
from moe_train.loading.starting_point import reopen_start
from moe_train.models.moe.routed_layer import moe_layers

logger = logging.getLogger(__name__)

_SURVEYED_STEPS = 8
_MOST_TOKENS = 2**17
_TOKENS_PER_PASS = 2**13


def select_experts(
    config: Config, corpus: Corpus, ranks: Ranks, continued: Checkpoint | None
) -> dict[int, list[int]]:
    """Return the experts to train, by block. A run that continues keeps those that it had.

    The first rank's choice counts, since another's rounding could tip a near tie. Every rank runs
    the survey, so that none waits for longer than `run.timeout` meanwhile.
    """
    if continued and (earlier := continued.config().train.selected_experts):
        return earlier
    selected = _most_used(config.at(1), corpus, ranks)
    return ranks.on_first(lambda: selected)


def _most_used(config: Config, corpus: Corpus, ranks: Ranks) -> dict[int, list[int]]:
    """Survey the first steps' sequences, which are the same under every parallelism strategy."""
    batch_size = config.train.batch_size
    length = config.data.seq_len
    share = config.train.select_experts
    assert share
    placement = Placement(ranks.device, config.model.offload, is_brief=True, ranks=ranks)
    model = materialize(reopen_start(config, corpus.tokenizer), placement=placement)
    if not moe_layers(model):
        raise UserError("train.select_experts needs a model that starts with experts")
    per_pass = min(batch_size, max(1, _TOKENS_PER_PASS // length))
    sampler = Sampler(corpus.train, config.data, Batching(1, per_pass, 1), config.data_seed)
    sequences = min(sampler.rows, _SURVEYED_STEPS * batch_size, max(1, _MOST_TOKENS // length))
    logger.info("selecting experts on %d sequences of the training data", sequences)
    usage = survey(model, kept_apart(model, sampler.batches(range(sequences))))
    del model
    collect_dropped()
    layers = usage.layers.items()
    return {block: fewest(layer.by_expert(layer.weights), share) for block, layer in layers}


def fewest(weights: Tensor, share: float) -> list[int]:
    """Return the fewest experts, at least one, that together have that share of the weights."""
    ordered, numbers = weights.sort(descending=True, stable=True)
    carried = ordered.cumsum(0)
    return sorted(numbers[: 1 + int((carried < share * carried[-1]).sum())].tolist())
