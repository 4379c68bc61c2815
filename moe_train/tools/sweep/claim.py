"""Locks a sweep's folder, and keeps sweep.json, the record of what its trials share."""

import json
import uuid
from contextlib import ExitStack

from moe_train.analysis.report.comparison import as_text
from moe_train.analysis.report.measure import LOSS, Measure
from moe_train.config.migration import migrated_sweep_record
from moe_train.config.run_folder import SWEEP_FILE, SWEEP_FORMAT_VERSION, RunFolder
from moe_train.config.start import Start
from moe_train.config.tree import Tree, differences, without
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.files import write_atomically
from moe_train.optim.schedules import warmup_steps
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.training.run_dir.claim import lock_folder


def claim_sweep(plan: SweepPlan, measure: Measure | None, held: ExitStack) -> SweepPlan:
    """Lock and record the sweep. Its grid may grow, but what its trials share may not change.

    Return the plan with any parent run pinned to the checkpoint that it had when the sweep began.
    """
    path = plan.folder / SWEEP_FILE
    folder = RunFolder(plan.folder)
    if folder.is_run() or not lock_folder(folder, held):
        raise UserError(f"{plan.folder} holds a single run, or is in use; choose another run.dir")
    if plan.base.run.resume == "never" and path.exists():
        raise UserError(f"{plan.folder} holds a sweep, and run.resume is never; choose another")
    record = _record_of(plan, measure)
    try:
        stored = migrated_sweep_record(json.loads(path.read_bytes())) if path.exists() else record
        record["id"] = stored["id"]
        record["pinned"] = [str(override) for override in stored["pinned"]]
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
    return plan._replace(request=plan.request.with_overrides(*record["pinned"]))


def _record_of(plan: SweepPlan, measure: Measure | None) -> Tree:
    record = {
        "format_version": SWEEP_FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "config": without(plan.base.given(), ("run.dir",)),
        "cases": plan.cases,
        "search": plan.space if plan.trials else None,
        "pinned": _pinned_parent(plan.request.start),
    }
    if plan.trials and measure and measure != LOSS:  # the study's values are of this metric
        record["metric"] = measure.metric + ":max" * measure.higher_is_better
    as_json: Tree = json.loads(json.dumps(record))
    return as_json


def _pinned_parent(start: Start) -> list[str]:
    """Return an override that names the newest checkpoint of the run that the trials start from."""
    if start.kind not in ("init", "fork"):
        return []
    newest = RunFolder(start.path.resolve()).checkpoint_folders()[:1]
    return [f"run.{start.kind}_from={checkpoint}" for checkpoint in newest]


def _settled(record: Tree) -> Tree:
    """Fill in the config's defaults, so that a value is the same whether or not it was given."""
    config = validate(record["config"])
    values = config.model_dump(mode="json")
    if steps := config.train.steps:  # then a warm-up is the same in either unit
        values["optim"] |= {"warmup_steps": warmup_steps(config.optim, steps), "warmup_ratio": None}
    return record | {"config": values}
