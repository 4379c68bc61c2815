"""The defaults that a config takes from an earlier run: its own past, or the run it starts from."""

import os
from collections.abc import Iterator
from typing import Any

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.training import BUDGET_KEYS
from moe_train.config.tree import Tree, only
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.files import read_sealed_json, user_path

# Their defaults follow the data, the starting model or the release, and any of those may have
# changed or gone by the time that a run resumes.
_KEPT_ON_RESUME = (
    *BUDGET_KEYS,
    *("train.batch_size", "train.tf32", "train.lora", "model.quantize"),
    *("data.seq_len", "data.val_fraction", "data.val_max_bytes"),
    *("optim.lr", "optim.weight_decay", "optim.warmup_steps", "optim.warmup_ratio"),
)
_KEPT_AFTER_INIT = (
    "data.seed",
    "train.unfreeze",
    "optim.schedule",
    "optim.decay_fraction",
    "optim.min_lr_ratio",
)
_FROM_PARENT = ("data.seq_len", "train.lora", "model.quantize")
_OTHER_METHODS = ("freeze", "only_experts", "select_experts", "selected_experts")


def inherited_defaults(given: Tree) -> Tree:
    """Return the defaults for a config whose dotted keys are `given`."""
    continued = _stored_config(given.get("run.dir")) or _stored_config(given.get("run.fork_from"))
    if continued:
        config, _ = continued
        after_init = _KEPT_AFTER_INIT if config.run.init_from else ()
        return _with_method(config, (*_KEPT_ON_RESUME, *after_init), given)
    if parent := _stored_config(given.get("run.init_from")):
        config, step = parent
        beside_lora = ("train.unfreeze",) if config.train.lora.rank else ()
        return _with_method(config.at(step), (*_FROM_PARENT, *beside_lora), given)
    return {}


def follow_parent(config: Config, given: Tree) -> None:
    """Settle what a new run takes from `run.init_from` once its own data is known."""
    if _stored_config(config.run.dir) or not (parent := _stored_config(config.run.init_from)):
        return
    if "data.seq_len" not in given:  # so that longer conversations may still raise it
        config.data.model_fields_set.discard("seq_len")
    earlier, _ = parent
    if not _training_paths(config) & _training_paths(earlier):
        return
    # A larger share would hold out text that the parent has trained on.
    config.data.derive("val_fraction", earlier.data.val_fraction)
    config.data.derive("val_max_bytes", earlier.data.val_max_bytes)
    if _data_seed(config) == _data_seed(earlier):  # or it would repeat the parent's first batches
        config.data.derive("seed", _data_seed(earlier) + 1)


def _data_seed(config: Config) -> int:
    return config.run.seed if config.data.seed is None else config.data.seed


def _with_method(config: Config, keys: tuple[str, ...], given: Tree) -> Tree:
    """Return those keys of the config, without the LoRA settings that the given ones replace."""
    rank = given.get("train.lora.rank", config.train.lora.rank)
    is_turned_off = str(rank) == "0" or given.get("train.lora", {}) is None
    has_other_method = any(_is_set(given, f"train.{key}") for key in _OTHER_METHODS)
    dropped: tuple[str, ...] = ()
    if config.train.lora.rank and (is_turned_off or has_other_method):
        dropped = ("train.lora", "train.unfreeze", "model.quantize")
    elif not config.train.lora.rank and (not is_turned_off or has_other_method):
        dropped = ("train.lora",)
    defaults = only(config.model_dump(mode="json"), [key for key in keys if key not in dropped])
    if str(rank) != str(config.train.lora.rank) and "train.lora" not in dropped:
        defaults["train"]["lora"]["alpha"] = None  # it follows the new rank
    return defaults


def _is_set(given: Tree, key: str) -> bool:
    return any(value for name, value in given.items() if f"{name}.".startswith(f"{key}."))


def _training_paths(config: Config) -> set[str]:
    locations = (location for source in config.data.train.values() for location in source.path)
    return {os.path.realpath(user_path(location)) for location in locations}


def _stored_config(run: Any) -> tuple[Config, int] | None:
    """Return the config and the step of a checkpoint, or of a run's newest one."""
    return next(_stored_configs(run), None) if isinstance(run, str | os.PathLike) else None


def _stored_configs(run: str | os.PathLike[str]) -> Iterator[tuple[Config, int]]:
    for path in RunFolder(user_path(run)).manifests():
        try:
            manifest = read_sealed_json(path)
            yield validate(manifest["config"]), manifest["step"]
        except (OSError, ValueError, KeyError, TypeError, UserError):
            continue  # the run names a damaged checkpoint when it opens it
