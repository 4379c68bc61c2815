"""Checks every MoE family of the installed transformers, and writes the table in docs/models.md.

python -m tests.families [family ...]

With names it checks only those, shows why any fail, and leaves the table alone.
"""

import contextlib
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", COLUMNS="300")
os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")

import transformers

from moe_train.errors import UserError, first_line
from tests.families.checks import CHECKS, Trial
from tests.families.tiny import families, is_wrapper, saved

PAGE, HEADING = Path(__file__).parents[2] / "docs" / "models.md", "## Families\n"
PASSING, FUSED = 0.95, 0.9  # the least shares


class Row(NamedTuple):
    family: str
    fault: str | None
    experts: str = ""
    documents: str = ""
    batching: str = ""


def check(family):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["MOE_TRAIN_CACHE"] = folder
        try:
            saved(family)
        except Exception as error:  # noqa: BLE001
            return Row(family, f"not built: {first_line(error)}")
        trial, failed = Trial(family), []
        for name in CHECKS:
            try:
                getattr(trial, name)()
            except Exception as error:  # noqa: BLE001
                if isinstance(error, UserError) and not trial.summary:
                    return Row(family, f"refused: {str(error).rpartition('trained: ')[2]}")
                failed.append(name)
                if len(sys.argv) > 1:
                    show(family, name, error)
        fault = f"fails: {', '.join(failed)}" if failed else None
        is_own = "own experts" in trial.summary.get("kernels", "") or "routing" in failed
        is_packed = trial.summary.get("documents", "").startswith("packed")
        experts = "own" if is_own else "fused"
        return Row(family, fault, experts, "packed" if is_packed else "apart", trial.batching)


def show(family, name, error):
    places = [
        f"{Path(x.filename).name}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)
    ]
    print(f"{family}, {name}: {error!r:.400} at {' '.join(places[-5:])}")


def main():
    rows = []
    with ProcessPoolExecutor(int(os.environ.get("JOBS", os.cpu_count()))) as pool:
        for row in pool.map(check, sys.argv[1:] or families()):
            print(*(cell or "passes" for cell in row[:2]), *row[2:], sep="\t", flush=True)
            rows.append(row)
    built = [row for row in rows if not (row.fault or "").startswith("not built")]
    passing = [row for row in built if not row.fault]
    fused = [row for row in passing if row.experts == "fused"]
    totals = (
        f"transformers {transformers.__version__} has {len(rows)} MoE families that generate text. "
        f"{len(built)} can be built tiny, {len(passing)} of those pass every check, and "
        f"{len(fused)} of those run on the fused op."
    )
    print(totals)
    if len(sys.argv) > 1:
        return len(passing) < len(rows)
    header = "| `model_type` | Multimodal | Experts | Documents | Sampling | Checks |"
    lines = [header, "|---" * 6 + "|"]
    for family, fault, *ways in rows:
        cells = f"`{family}`", "yes" * is_wrapper(family), *ways, fault or "pass"
        lines.append(f"| {' | '.join(cells)} |")
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    PAGE.write_text("\n".join([before + HEADING, totals, "", *lines, ""]), encoding="utf-8")
    return len(passing) < PASSING * len(built) or len(fused) < FUSED * len(passing)


if __name__ == "__main__":
    sys.exit(main())
