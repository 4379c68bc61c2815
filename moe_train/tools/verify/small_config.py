"""Cuts a config down to what one process and several ranks can all run in seconds."""

from typing import Any

from moe_train.config.schema import Config
from moe_train.config.tree import flatten, merge, nest
from moe_train.config.validation import validate

_SEQUENCES_PER_RANK = 4
_MICRO_BATCH_SIZE = 2  # so that the trial accumulates gradients
_CAPS = {
    "data.seq_len": 128,
    "model.paths.warmup_steps": 1,  # so that the trial sees its end
    "model.dropout": 0.0,  # each rank draws its own masks
    "train.fp32_warmup_steps": 0,  # or the trial would end before the run's precision began
}
_SIZE_CAPS = {
    "model.hidden_size": 128,
    "model.head_size": 32,
    "model.mlp_size": 256,
    "model.moe.dense_layers": 1,
}
_MOST_LAYERS = 4
_MOST_EXPERT_WEIGHTS = 2**20  # in a layer


def shrink(config: Config, ranks: int) -> tuple[Config, list[str]]:
    """Return a small config, and its changes. Experts, router, losses and optimizer stay."""
    tree = config.model_dump(mode="json")
    before = flatten(tree)
    values: dict[str, Any] = {key: min(before[key], cap) for key, cap in _caps(config).items()}
    values["train.batch_size"] = ranks * _SEQUENCES_PER_RANK
    values["train.micro_batch_size"] = _MICRO_BATCH_SIZE
    values["train.compile"] = False  # replayed routes would be compiled in
    values["stages"] = []
    if values.get("data.seq_len", config.data.seq_len) < config.data.seq_len:
        tree["data"]["truncate"] = True
    if config.objective.samples_batches:  # whose length follows from its prompts
        del tree["data"]["seq_len"]
    changes = []
    for key, value in values.items():
        tree = merge(tree, nest(key, value))
        if value != before[key]:
            changes.append(f"{key} {before[key]} -> {value}")
    return validate(tree), changes


def _caps(config: Config) -> dict[str, float]:
    """Return the most that each key may be. Only our own new model gets other sizes."""
    caps = dict(_CAPS)
    if config.data.pairs:  # a shorter sequence might hold no pair
        del caps["data.seq_len"]
    elif config.objective.samples_batches:
        del caps["data.seq_len"]
        caps |= {"objective.samples": 2, "objective.max_new_tokens": 2}
    else:
        caps["data.seq_len"] -= caps["data.seq_len"] % config.train.sequence_parallel
    if config.inherits_model or config.model.architecture:
        return caps
    caps |= _SIZE_CAPS
    experts = max(1, config.model.moe.experts)
    affordable_size = _MOST_EXPERT_WEIGHTS // (3 * _SIZE_CAPS["model.hidden_size"] * experts)
    caps["model.moe.expert_size"] = min(128, max(8, affordable_size))
    names_layers = config.model.moe.layers or isinstance(config.train.only_experts, dict)
    if not names_layers:
        caps["model.layers"] = _MOST_LAYERS if experts <= 16 else 2
    return caps
