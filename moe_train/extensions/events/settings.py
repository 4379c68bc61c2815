"""What an event table asks of the rest of a config. It imports no torch."""

from moe_train.config.data import BUILTIN_SOURCES, UNNAMED, DataConfig, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS
from moe_train.config.schema import Config
from moe_train.errors import first_that_holds

_TO_THE_END = ("final_value", "next_occurrence")  # the objectives that look to a sequence's end


def settle(config: Config) -> None:
    """Give the config the defaults for events, or raise a ValueError at a conflict."""
    if config.data.format != "events":
        _check_unused(config)
        return
    _derive_defaults(config)
    if conflict := first_that_holds(_conflicts(config)):
        raise ValueError(conflict)


def _check_unused(config: Config) -> None:
    if config.data.events.columns:
        raise ValueError("data.events.inputs and targets have no effect without data.format=events")
    if config.objective.name in _TO_THE_END:
        raise ValueError(f"objective.name={config.objective.name} needs data.format=events")


def _derive_defaults(config: Config) -> None:
    data = config.data
    paths = {name: source.path for name, source in data.train.items()}
    if paths == {name: [path] for name, path in BUILTIN_SOURCES.items()}:
        data.train = {UNNAMED: SourceConfig(path=[BUILTIN_EVENTS])}
    # A fine-tune holds out as much of a table as any run does.
    data.derive("val_fraction", 0.1)
    data.derive("val_max_bytes", DataConfig.model_fields["val_max_bytes"].default)
    if config.objective.name in _TO_THE_END:  # a shorter window would be another task
        data.events.derive("context", 0)
        data.events.derive("split", "sequence" if data.events.sequence else "time")


def _conflicts(config: Config) -> dict[str, object]:
    data = config.data
    events = data.events
    objective = config.objective
    conflicts: dict[str, object] = {
        "data.format=events needs columns in data.events.inputs and targets": (
            not (events.inputs and events.targets)
        ),
        "data.format=events takes one table in data.train and at most one in data.val, each a "
        "file, a folder or a list of them, and no data.tokenizer": (
            len(data.train) > 1 or len(data.val or ()) > 1 or data.tokenizer != "bpe"
        ),
        f"data.events.context leaves nothing to score; choose it below {data.seq_len}": (
            (events.context or 0) >= data.seq_len
        ),
        f"data.events.stride would skip events; choose it from 1 to {data.seq_len}": (
            (events.stride or 1) > data.seq_len
        ),
        "objective.name=denoise is for text and bits; for events, use masked": (
            objective.name == "denoise"
        ),
        "objective.trigger_column must be among data.events.inputs or targets": (
            objective.name == "next_occurrence" and objective.trigger_column not in events.columns
        ),
    }
    for stage in config.stages:
        message = f"the stage at step {stage.step} cannot change the length of sequences of events"
        conflicts[message] = stage.seq_len
    return conflicts
