"""Cuts a config down to what one process and several ranks can all run in seconds."""

from moe_train.config.schema import Config
from moe_train.config.tree import flatten, merge, nest
from moe_train.config.validation import validate

_ROWS_PER_RANK, _ACCUMULATION = 4, 2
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
_MOST_LAYERS, _MOST_EXPERT_WEIGHTS = 4, 2**20


def shrink(config: Config, ranks: int) -> tuple[Config, list[str]]:
    """The experts, the router, the losses and the optimizer stay. Also lists what changed.

    A model that starts from trained weights keeps its sizes.
    """
    tree = config.model_dump(mode="json")
    before, moe, caps = flatten(tree), config.model.moe, dict(_CAPS)
    caps["data.seq_len"] -= caps["data.seq_len"] % config.train.sequence_parallel
    if config.data.pairs:  # a shorter sequence might hold no pair
        del caps["data.seq_len"]
    if not (config.is_fine_tune or config.run.fork_from):
        experts = max(1, moe.experts)
        caps |= _SIZE_CAPS
        affordable = _MOST_EXPERT_WEIGHTS // (3 * 128 * experts)
        caps["model.moe.expert_size"] = min(128, max(8, affordable))
        if not (moe.layers or isinstance(config.train.only_experts, dict)):  # they name layers
            caps["model.layers"] = _MOST_LAYERS if experts <= 16 else 2
    values: dict[str, object] = {key: min(before[key], cap) for key, cap in caps.items()}
    values["train.batch_size"] = ranks * _ROWS_PER_RANK
    values["train.micro_batch_size"] = _ROWS_PER_RANK // _ACCUMULATION
    values["train.compile"] = False  # replayed routes would be compiled in
    values["stages"] = []
    if values.get("data.seq_len", before["data.seq_len"]) < before["data.seq_len"]:
        tree["data"]["truncate"] = True
    for key, value in values.items():
        tree = merge(tree, nest(key, value))
    changes = [f"{key} {before[key]} -> {v}" for key, v in values.items() if v != before[key]]
    return validate(tree), changes
