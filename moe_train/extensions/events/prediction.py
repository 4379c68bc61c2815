"""`moe_train.predict`. It checks its arguments before it imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from moe_train.config.fields import listed
from moe_train.errors import UserError
from moe_train.files import user_path

_SUFFIXES = (".csv", ".tsv", ".parquet")


def predict(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    embeddings: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
) -> Path:
    """Write a row for each sequence of an event table, as `moe-train predict` does.

    Args:
        data: a file, folder or glob, or a list of them, read with the run's settings unless
            others are given.
        out: a new file that ends in `.csv`, `.tsv` or `.parquet`.
        embeddings: write each sequence's embedding, and not its targets.
    """
    path = user_path(out)
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{out} must end in {', '.join(_SUFFIXES)}")
    if path.exists():
        raise UserError(f"{out} exists; choose another name, or remove it")
    from moe_train.extensions.events.predictor import predictions
    from moe_train.extensions.events.table_writer import write_table
    from moe_train.inference.trained_run import Trained
    from moe_train.loading.saved_model import SavedRun

    trained = Trained(SavedRun(run))
    if trained.config.data.format != "events":
        raise UserError(f"{run} was not trained on an event table; use moe-train generate")
    reading = trained.reading([*map(os.fspath, listed(data))], None, encoding, decimal, date_format)
    write_table(path, predictions(trained, reading, embeddings))
    return path
