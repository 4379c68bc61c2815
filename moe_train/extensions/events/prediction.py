"""`moe_train.predict`. It checks its arguments before it imports torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from moe_train.arguments import PathName, type_checked
from moe_train.data.given_rows import GivenData, as_locations
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.progress import progress
from moe_train.startup import importing

if TYPE_CHECKING:
    from moe_train.inference.loaded_source import AnyModel

_SUFFIXES = (".csv", ".tsv", ".parquet")


@type_checked
def predict(
    run: "AnyModel",
    data: GivenData,
    out: PathName,
    *,
    embeddings: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
) -> Path:
    """Write a row for each sequence of an event table, as `moe-train predict` does.

    Args:
        run: a run, a checkpoint, or what `load_model` returned for one.
        data: a file, folder, glob or `Dataset`, a list of them, or a list of rows. It is read
            with the run's settings unless others are given.
        out: a new file that ends in `.csv`, `.tsv` or `.parquet`.
        embeddings: write each sequence's embedding, and not its targets.
    """
    path = user_path(out)
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{out} must end in {', '.join(_SUFFIXES)}")
    if path.exists():
        raise UserError(f"{out} exists; choose another name, or remove it")
    with importing():
        from moe_train.data.modality import FileOptions
        from moe_train.extensions.events.predictor import predictions
        from moe_train.extensions.events.table_writer import write_table
        from moe_train.inference.loaded_source import LoadedSource, open_model
        from moe_train.inference.runner import running
        from moe_train.inference.settings import (
            batching_for,
            settings_for,
            with_validation_data,
        )

    paths = as_locations(data)
    source = open_model(run)
    config = settings_for(source, None if isinstance(source, LoadedSource) else "fp32")
    if config.data.format != "events":
        raise UserError(f"{source.name} was not trained on an event table; use moe-train generate")
    options = FileOptions(encoding=encoding, decimal=decimal, date_format=date_format)
    config = with_validation_data(config, paths, options)
    with running(source, config) as runner, progress("predicting"):
        size = batching_for(source, config, runner.device).micro_batch_size
        write_table(path, predictions(runner.model, source.tokenizer(), config, size, embeddings))
    return path
