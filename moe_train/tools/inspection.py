"""`moe_train.inspect`: what a model's routers do with some text."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.analysis.inspection import Surveys, TableRow, routing_tables
from moe_train.analysis.report.inspection import inspection_page
from moe_train.analysis.report.pages import check_name, write_page
from moe_train.analysis.survey import kept_apart, survey
from moe_train.arguments import PathName, type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.data.given_rows import GivenData, as_locations
from moe_train.data.modality import FileOptions
from moe_train.data.sampler import evenly_spaced
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.inference.data import open_sample_text, sample_batches
from moe_train.inference.loaded_source import AnyModel, LoadedSource, open_model
from moe_train.inference.runner import Runner, running
from moe_train.inference.settings import settings_for
from moe_train.loading.source import ModelSource
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.records import Batch
from moe_train.tracking.notices import without_controls


class Inspection(NamedTuple):
    tokens: dict[str, int]  # by data set
    layers: list[TableRow]
    experts: list[TableRow]
    pairs: list[TableRow]
    report: Path


@type_checked
def inspect(
    model: AnyModel,
    data: GivenData,
    *,
    against: AnyModel | None = None,
    out: PathName = "inspection.html",
    tokens: int = 8192,
    seq_len: int | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Inspection:
    """Study an MoE's routing, and write the report, as `moe-train inspect` does.

    Args:
        model: a run, a checkpoint, a transformers or peft folder, a hub id at `revision`, or a
            loaded model.
        data: a file, folder, glob, hub dataset, `Dataset` or list of rows, or a list of data sets
            to compare.
        against: another model with the same tokenizer and MoE layers.
        tokens: about how many to take of each data set, evenly spaced.
        dtype: what to compute in, as for `evaluate`.
        offload: where the weights live, as for `evaluate`.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    report_path = user_path(out)
    check_name(report_path)
    if tokens < 1:
        raise UserError(f"tokens must be at least 1, not {tokens}")
    paths = as_locations(data)
    source = open_model(model, revision, tokenizer)
    text_tokenizer = source.tokenizer()
    other = None if against is None else _open_other(against, source, text_tokenizer)
    config, stores = open_sample_text(
        source,
        text_tokenizer,
        settings_for(source, dtype, offload),
        paths,
        FileOptions(text_field, encoding),
        seq_len,
    )
    length = config.data.seq_len
    batches = {
        name: sample_batches(evenly_spaced([store], length, tokens // length), length)
        for name, store in stores.items()
    }
    surveys, *others = _survey_each([source, other] if other else [source], batches, dtype, offload)

    @cache
    def spell(token: int) -> str:
        text = text_tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return without_controls(str(text))

    tables = routing_tables(surveys, spell, others[0] if others else None)
    page = inspection_page(source.name, other.name if other else None, surveys, tables, spell)
    return Inspection(page["tokens"], *tables, write_page("inspection.html", page, report_path))


def _open_other(
    model: AnyModel, first: ModelSource, tokenizer: PreTrainedTokenizerBase
) -> ModelSource:
    """Open the second model. A loaded one that brings no tokenizer is taken to have the first's."""
    source = open_model(model)
    brings_tokenizer = not isinstance(source, LoadedSource) or source.record
    if brings_tokenizer and source.tokenizer().get_vocab() != tokenizer.get_vocab():
        raise UserError(
            f"{source.name} has another tokenizer than {first.name}, so no token is the same"
        )
    return source


def _survey_each(
    sources: list[ModelSource],
    batches: dict[str, list[Batch]],
    dtype: Precision | None,
    offload: OffloadChoice,
) -> list[Surveys]:
    """Return each model's surveys, in all of which the tokens have the same order."""
    with ExitStack() as stack:
        runners = []
        for source in sources:
            config = settings_for(source, dtype, offload)
            runner = stack.enter_context(running(source, config))
            adopt_layers(runner.model)  # a loaded model's are not ours yet
            if not moe_layers(runner.model):
                raise UserError(f"{source.name} is a dense model, and has no routing to inspect")
            batches = {name: kept_apart(runner.model, batches[name]) for name in batches}
            runners.append(runner)
        return [_surveys(runner, batches) for runner in runners]


def _surveys(runner: Runner, batches: dict[str, list[Batch]]) -> Surveys:
    with runner.computing():
        return {name: survey(runner.model, batches[name]) for name in batches}
