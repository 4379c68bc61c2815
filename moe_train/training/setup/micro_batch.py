"""`train.micro_batch_size: auto` on a GPU: the largest that fits its memory."""

import torch
from transformers import PreTrainedModel

from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS, plan_batching
from moe_train.config.job import Job
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.attention import attention_in_use
from moe_train.training.setup.memory_estimate import SAFE_SHARE, Sizes, estimate_memory

_MOST_TOKENS = 65_536


def fit_micro_batch(job: Job, model: PreTrainedModel, ranks: Ranks) -> Job:
    """By the rank that has the least room. The model is still empty."""
    config = job.config
    if config.train.micro_batch_size != "auto" or ranks.device.type != "cuda":
        return job
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(ranks.device)
    # What is free changes from one start to the next, and the order of summation would with it.
    room = SAFE_SHARE * min(ranks.on_each(lambda: total if config.train.deterministic else free))
    sizes = Sizes.of(model)._replace(attention=attention_in_use(model))
    return with_largest_micro_batch(job, sizes, room)


def with_largest_micro_batch(job: Job, sizes: Sizes, room: float) -> Job:
    """That fits in so many bytes of a GPU, or else with one sequence."""
    # The estimate knows nothing of what a frozen model or a user's own objective holds.
    is_known = job.config.objective.is_built_in and not job.config.objective.uses_frozen_model
    tokens = _MOST_TOKENS if is_known else AUTO_MICRO_BATCH_TOKENS
    while True:
        job = job._replace(batching=plan_batching(job.config, job.layout.ranks, tokens))
        needed = estimate_memory(job.largest_stage(), sizes, True).total
        if job.batching.micro_batch_size == 1 or needed <= room:
            return job
        tokens = job.micro_batch_tokens - 1
