"""The defaults that a config takes from the checkpoint that its run starts from."""

import os

from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.config.stored import StoredConfig
from moe_train.config.training import BUDGET_KEYS
from moe_train.config.tree import Tree, only, without
from moe_train.files import user_path

# How a run trains a part of the model. These go together.
_METHOD = ("train.lora", "train.unfreeze", "model.quantize")
_OTHER_METHODS = ("freeze", "only_experts", "select_experts", "selected_experts")
# A release may tune these anew in a preset, so a run that goes on takes them from no preset.
TUNED_KEYS = "size", "optim.betas", "optim.muon_momentum", "optim.lr_scale"
# Their defaults follow the data, the starting model or the release, and any of those may have
# changed or gone by the time that a run goes on.
_KEPT_BY_A_CONTINUATION = (
    *_METHOD,
    *BUDGET_KEYS,
    *TUNED_KEYS,
    *("train.batch_size", "train.tf32"),
    *("data.seq_len", "data.seed", "data.val_fraction", "data.val_max_bytes"),
    *("optim.lr", "optim.weight_decay", "optim.warmup_steps", "optim.warmup_ratio"),
    *("optim.schedule", "optim.decay_fraction", "optim.min_lr_ratio", "optim.matrices"),
)


def inherited_defaults(start: Start, stored: StoredConfig, given: Tree) -> Tree:
    """Return the defaults of a run for which the user has given these dotted keys."""
    if start.continues:
        earlier = stored.config
        keys: tuple[str, ...] = _KEPT_BY_A_CONTINUATION
    else:
        earlier = stored.config.at(stored.step)
        method = _METHOD if earlier.train.lora.rank else ("model.quantize",)
        keys = ("data.seq_len", *method)
    defaults = only(earlier.model_dump(mode="json"), keys)
    return without(defaults, _superseded_keys(earlier, given))


def _superseded_keys(earlier: Config, given: Tree) -> tuple[str, ...]:
    """Return the earlier run's LoRA keys that make no sense beside what the user has chosen."""
    earlier_rank = earlier.train.lora.rank
    if not earlier_rank:
        return ("train.lora",)
    rank = given.get("train.lora.rank", earlier_rank)
    is_turned_off = rank in (None, 0, "0") or given.get("train.lora", {}) is None
    if is_turned_off or _chooses_another_method(given):
        return _METHOD
    if str(rank) != str(earlier_rank):  # an override's value is still text
        return ("train.lora.alpha", "train.lora.overrides")
    return ()


def _chooses_another_method(given: Tree) -> bool:
    sections = tuple(f"train.{name}." for name in _OTHER_METHODS)
    return any(value and f"{key}.".startswith(sections) for key, value in given.items())


def adapt_data_to_parent(config: Config, parent: Config, given: Tree) -> None:
    """Settle the `data` section of a run that starts from its parent's weights."""
    if "data.seq_len" not in given:  # the parent's is a minimum, which longer conversations raise
        config.data.model_fields_set.discard("seq_len")
    if not _training_paths(config) & _training_paths(parent):
        return
    # A larger share would hold out text that the parent has trained on.
    config.data.derive("val_fraction", parent.data.val_fraction)
    config.data.derive("val_max_bytes", parent.data.val_max_bytes)
    if config.data_seed == parent.data_seed:  # or it would repeat the parent's first batches
        config.data.derive("seed", parent.data_seed + 1)


def _training_paths(config: Config) -> set[str]:
    locations = (location for source in config.data.train.values() for location in source.path)
    return {os.path.realpath(user_path(location)) for location in locations}
