"""Uses a trained run: its loss on text, and its continuation of a prompt."""

import math
import os
from functools import partial

import torch

from moe_train.checkpoint.catalog import open_trained
from moe_train.config.batching import plan_batching
from moe_train.config.loading import load_config
from moe_train.data.corpus import prepare_corpus, prepare_validation
from moe_train.engines.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.models.generation import continue_text
from moe_train.objectives import OBJECTIVES
from moe_train.training.validation import validation_metrics


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    text_field: str | None = None,
    encoding: str | None = None,
) -> dict[str, float]:
    """The checkpoint's `step` and its `val/...` metrics, computed in fp32.

    On the run's own validation text, or on all of `data`: a file, folder, glob or hub dataset,
    which is read with the run's `text_field` and `encoding` unless others are given.
    """
    checkpoint = open_trained(run)
    config = checkpoint.config()
    if data is None:
        corpus = prepare_corpus(
            config.data, checkpoint.tokenizer() if config.run.init_from else None
        )
        if corpus.fingerprint() != checkpoint.manifest.state["corpus"]:
            raise UserError(
                "the run's data has changed since it trained, so its validation text is gone; "
                "name the text to evaluate on with --data"
            )
        stores = corpus.val
    else:
        reading = {"text_field": text_field or config.data.text_field}
        reading["encoding"] = encoding or config.data.encoding
        given = load_config({"data": {"val": {"path": data}, **reading}}).data
        stores = prepare_validation(given, checkpoint.tokenizer())
    ranks, objective = Ranks(local_device()), OBJECTIVES[config.objective.name]
    loss_sum = partial(objective.loss_sum, checkpoint.model(ranks.device))
    batching = plan_batching(config, ranks.size)
    with torch.no_grad():
        metrics = validation_metrics(
            loss_sum, objective, stores, config.data.seq_len, batching, ranks
        )
    return {"step": checkpoint.manifest.step, **metrics}


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> str:
    """The prompt and the model's continuation of it. Temperature 0 is greedy."""
    limits = {
        "max_new_tokens must be at least 1": max_new_tokens >= 1,
        "temperature must be 0, or at least 0.0001": not temperature
        or 1e-4 <= temperature < math.inf,
        "top_p must be above 0 and at most 1": 0 < top_p <= 1,
        "seed must be from 0 to 2**63": 0 <= seed <= 2**63,
        "the prompt must be valid Unicode": prompt.encode(errors="ignore").decode() == prompt,
    }
    for limit, met in limits.items():
        if not met:
            raise UserError(limit)
    checkpoint = open_trained(run)
    return continue_text(
        checkpoint.model(local_device()),
        checkpoint.tokenizer(),
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
    )
