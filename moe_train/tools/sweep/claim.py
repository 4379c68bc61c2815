"""Locks a sweep's folder, and keeps sweep.json, the record of what its trials share."""

import json
import uuid
from contextlib import ExitStack

from moe_train.analysis.report.comparison import as_text
from moe_train.analysis.report.measure import LOSS, Measure
from moe_train.config.data import BUILTIN
from moe_train.config.events import BUILTIN_EVENTS
from moe_train.config.run_folder import SWEEP_FILE, RunFolder
from moe_train.config.tree import Tree, differences, flatten, merge, without
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.files import write_atomically
from moe_train.optim.schedules import warmup_steps
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.training.run_dir.claim import lock_folder

_FORMAT_VERSION = 2
# The defaults that a record without a version was written under, and that have changed since.
_FIRST_DEFAULTS = {
    "optim": {"warmup_steps": 20, "weight_decay": 0.1},
    "data": {"val_fraction": 0.02, "val_max_bytes": 4_000_000},
}


def claim_sweep(plan: SweepPlan, measure: Measure | None, held: ExitStack) -> None:
    """A grid may grow. What its finished trials were trained with may not change."""
    path, folder = plan.folder / SWEEP_FILE, RunFolder(plan.folder)
    if folder.is_run() or not lock_folder(folder, held):
        raise UserError(f"{plan.folder} holds a single run, or is in use; choose another run.dir")
    if plan.base.run.resume == "never" and path.exists():
        raise UserError(f"{plan.folder} holds a sweep, and run.resume is never; choose another")
    record = _record_of(plan, measure)
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else record
        record["id"] = stored["id"]
        record["cases"] = stored["cases"] | plan.cases
        stored["cases"] = plan.cases | stored["cases"]
        changed = differences(_settled(stored), _settled(record))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged; delete it, and the sweep goes on as a new one in MLflow"
        ) from error
    if changed:
        keys = (
            f"{key.removeprefix('config.')} ({as_text(was)})" for key, (was, _) in changed.items()
        )
        raise UserError(
            f"{plan.folder} holds a sweep that differs in {', '.join(keys)}; give it those values, "
            "or choose another run.dir"
        )
    write_atomically(path, json.dumps(record, indent=1) + "\n")


def _record_of(plan: SweepPlan, measure: Measure | None) -> Tree:
    record = {
        "format_version": _FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "config": without(plan.base.given(), ("run.dir",)),
        "cases": plan.cases,
        "search": plan.space if plan.trials else None,
    }
    if plan.trials and measure and measure != LOSS:  # the study's values are of this metric
        record["metric"] = measure.metric + ":max" * measure.higher_is_better
    as_json: Tree = json.loads(json.dumps(record))
    return as_json


def _settled(record: Tree) -> Tree:
    """Fill in the config's defaults, so that a value is the same whether or not it was given."""
    settings = record["config"]
    if "format_version" not in record:
        settings = _with_first_defaults(settings)
    config = validate(settings)
    values = config.model_dump(mode="json")
    if steps := config.train.steps:  # then a warm-up is the same in either unit
        values["optim"] |= {"warmup_steps": warmup_steps(config.optim, steps), "warmup_ratio": None}
    return record | {"format_version": _FORMAT_VERSION, "config": values}


def _with_first_defaults(settings: Tree) -> Tree:
    is_events = flatten(settings).get("data.format") == "events"
    defaults = without(_FIRST_DEFAULTS, ("data.val_fraction",) if is_events else ())
    if "train" not in settings.get("data", {}):
        defaults = merge(defaults, {"data": {"train": BUILTIN_EVENTS if is_events else BUILTIN}})
    return merge(defaults, settings)
