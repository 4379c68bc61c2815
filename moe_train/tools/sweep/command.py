"""`moe_train.sweep`. It checks its arguments before it imports torch."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moe_train.arguments import type_checked
from moe_train.config.deepspeed_file import read_deepspeed
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource
from moe_train.config.named_layouts import check_count
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.startup import importing
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.tools.sweep.space import check_grid, read_space
from moe_train.training.request import read_request

if TYPE_CHECKING:
    from moe_train.tools.sweep.runner import SweepResult


@type_checked
def sweep(
    config: ConfigSource = None,
    *overrides: str,
    vary: Mapping[str, str | Sequence[Any]] | None = None,
    cases: Mapping[str, str] | None = None,
    seeds: int = 1,
    trials: int | None = None,
    dense_baseline: bool = False,
    deepspeed: str | os.PathLike[str] | None = None,
    ranks: int = 1,
    metric: str | None = None,
    predict: float | None = None,
) -> "SweepResult":
    """Train a grid or a search, as `moe-train sweep` does. `run.dir` names the sweep's folder.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        vary: for each key, its values: a list, `"A,B"`, or for a search `"LOW..HIGH[:log]"`.
        cases: named sets of overrides, each a string, that form one more axis.
        trials: search with Optuna for this many, in place of the whole grid.
        ranks: processes on this machine for each trial.
        metric: to rank by: `val/NAME`, or `val/NAME:max`. By default one that compares.
        predict: the FLOPs of a run whose loss and best depth a sweep over `size` predicts. By
            default five times its largest budget.
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a sweep starts its own ranks; run it without a launcher, with --ranks")
    check_count("seeds", seeds)
    check_count("ranks", ranks)
    if trials is not None:
        check_count("trials", trials)
    if predict is not None and not 0 < predict < math.inf:
        raise UserError(f"predict must be a budget in FLOPs, such as 1e15, not {predict}")
    space = read_space(vary or {}, cases or {})
    if not space and (trials or not (seeds > 1 or dense_baseline)):
        raise UserError("a sweep needs something to vary; add --vary KEY=A,B, --case or --seeds")
    if trials and seeds > 1:
        raise UserError(
            "a search trains one seed for each trial; repeat the best with --seeds afterwards"
        )
    if not trials:
        check_grid(space)
    layout = Layout(ranks, read_deepspeed(deepspeed) if deepspeed else None)
    request = replace(read_request(config, overrides, layout), allows_idle_keys=True)
    base = request.layers.config()
    folder = base.run.dir or f"runs/{request.layers.default_name(base)}-sweep"
    plan = SweepPlan(
        request=request,
        base=base,
        folder=user_path(folder).absolute(),
        space=space,
        cases=dict(cases or {}),
        seeds=seeds,
        trials=trials,
        dense_baseline=dense_baseline,
        metric=metric,
        arguments=(*_as_argument(config), *overrides),
        predict=predict,
    )
    plan.check()
    with importing():
        from moe_train.tools.sweep.runner import run_sweep

    return run_sweep(plan)


def _as_argument(config: ConfigSource) -> tuple[str, ...]:
    """Return a config's source as the command line has it. A mapping becomes overrides."""
    if config is None or isinstance(config, str | os.PathLike):
        return (os.fspath(config),) if config else ()
    settings = flatten(config.given() if isinstance(config, Config) else config)
    return tuple(f"{key}={json.dumps(value, default=str)}" for key, value in settings.items())
