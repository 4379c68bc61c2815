"""`moe_train.report`."""

import os
from pathlib import Path

from moe_train.analysis.report.comparison import Entry, comparison_page, ranked
from moe_train.analysis.report.heat_maps import HeatMaps
from moe_train.analysis.report.history import read_history
from moe_train.analysis.report.pages import write_page
from moe_train.analysis.report.single import single_page
from moe_train.errors import UserError
from moe_train.files import user_path, writing
from moe_train.tracking.loads import read_loads


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write one run's report, or a comparison of several, and return its path.

    By default that is `report.html` in the run's folder, or `comparison.html` here.
    """
    if not runs:
        raise UserError("a report needs at least one run folder")
    paths = dict.fromkeys(user_path(run).resolve() for run in runs)
    histories = [read_history(path) for path in paths]
    if len(histories) > 1:
        return write_comparison(ranked(histories), {}, user_path(out or "comparison.html"))
    [run] = histories
    maps = HeatMaps.of(loads) if (loads := read_loads(run.folder.loads)) else None
    path = write_page("run.html", single_page(run, maps), user_path(out or run.folder.report))
    if maps and not out:
        with writing(run.folder.heat_map):
            maps.save(run.folder.heat_map)
    return path


def write_comparison(entries: list[Entry], failures: dict[str, str], path: Path) -> Path:
    return write_page("comparison.html", comparison_page(entries, failures), path)
