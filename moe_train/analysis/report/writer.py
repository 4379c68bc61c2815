"""`moe_train.report`: writes one run's report, or a comparison of several."""

from pathlib import Path
from typing import Any

from moe_train.analysis.report.comparison import comparison_page, ranked
from moe_train.analysis.report.forecast import forecast
from moe_train.analysis.report.heat_maps import HeatMaps
from moe_train.analysis.report.history import History, read_history
from moe_train.analysis.report.measure import shared_measure
from moe_train.analysis.report.pages import write_page
from moe_train.analysis.report.single import single_page
from moe_train.arguments import PathName, type_checked
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import user_path, writing
from moe_train.progress import progress
from moe_train.tracking.loads import read_loads


@type_checked
def report(*runs: PathName, out: PathName | None = None, with_text: bool = False) -> Path:
    """Write one run's report, or a comparison of several, and return its path.

    By default that is `report.html` in the run's folder, or `comparison.html` here. A file outside
    the run's folder has validation text and error messages only `with_text`.
    """
    if not runs:
        raise UserError("a report needs at least one run folder")
    paths = dict.fromkeys(user_path(run).resolve() for run in runs)
    histories = [read_history(path) for path in paths]
    if len(histories) == 1:
        return _report_run(histories[0], out, with_text)
    measure = shared_measure([run.config for run in histories])
    entries = ranked(histories, measure)
    page = comparison_page(entries, measure, {})
    page |= {"with_text": with_text, "forecast": measure and forecast(entries)}
    return write_page("comparison.html", page, user_path(out or "comparison.html"))


@progress("writing the report")
def _report_run(run: History, out: PathName | None, with_text: bool) -> Path:
    loads = read_loads(run.folder.loads)
    heat_maps = HeatMaps.of(loads) if loads else None
    page = single_page(run, heat_maps)
    if out:
        stays_inside = user_path(out).resolve().is_relative_to(run.folder.path)
        page["with_text"] = with_text or stays_inside
        return write_page("run.html", page, user_path(out))
    if heat_maps:
        with writing(run.folder.heat_map):
            heat_maps.save(run.folder.heat_map)
    return write_reports("run.html", page, run.folder)


def write_reports(template: str, page: dict[str, Any], folder: RunFolder) -> Path:
    """Write a folder's own report, and the copy without the user's text that may leave it."""
    write_page(template, page | {"with_text": False}, folder.report_without_text)
    return write_page(template, page | {"with_text": True}, folder.report)
