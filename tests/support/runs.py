"""Reads what a run left in its folder."""

import json
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def series(folder, name):
    return {line["step"]: line[name] for line in lines_of(folder) if name in line}


def repeatable_lines(folder):
    """Without what depends on the clock, the device and the layout."""
    return [
        {
            name: value
            for name, value in line.items()
            if name not in ("train/tokens_per_sec", "train/mfu", "train/peak_memory_gb")
            and not name.startswith("exchange/")
        }
        for line in lines_of(folder)
    ]


def status_of(folder):
    return json.loads(Path(folder, "status.json").read_text())
