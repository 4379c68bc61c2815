"""Brings the settings that an earlier release stored up to date. It runs on every stored config."""

import copy

from moe_train.config.data import BUILTIN
from moe_train.config.events import BUILTIN_EVENTS
from moe_train.config.run_folder import SWEEP_FORMAT_VERSION
from moe_train.config.tree import Tree, flatten, merge


def migrated_settings(stored: Tree) -> Tree:
    """Return stored settings with a value for each newer key whose default would change the run."""
    settings = copy.deepcopy(stored)
    evaluation = settings.get("eval")
    if isinstance(evaluation, dict) and evaluation.get("tasks"):
        evaluation.setdefault("tasks_chat", False)  # tasks were asked without a chat template
    optim = settings.get("optim")
    if isinstance(optim, dict) and optim.get("name") not in (None, "adamw", "sgd"):
        optim.setdefault("matrices", ["attention", "mlp", "experts"])
    if isinstance(model := settings.get("model"), dict) and model.get("pretrained"):
        model.setdefault("mtp", 0)  # a model's own heads were left as they were
    return settings


def migrated_run_record(stored: Tree) -> Tree:
    """Return the content of a run.json with the keys that it has gained."""
    return {"dir": None, "left_open": {"train.precision": None}} | stored


def migrated_sweep_record(stored: Tree) -> Tree:
    """Return the content of a sweep.json with its newer keys, and the defaults that it had."""
    stored = {"pinned": []} | stored
    if "format_version" in stored:
        return stored
    settings = stored["config"]
    is_events = flatten(settings).get("data.format") == "events"
    data: Tree = {"val_max_bytes": 4_000_000}
    if not is_events:
        data["val_fraction"] = 0.02
    if "train" not in settings.get("data", {}):
        data["train"] = BUILTIN_EVENTS if is_events else BUILTIN
    defaults = {"optim": {"warmup_steps": 20, "weight_decay": 0.1}, "data": data}
    return stored | {"format_version": SWEEP_FORMAT_VERSION, "config": merge(defaults, settings)}
