"""`moe_train.inspect`: what a model's routers do with some text."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from moe_train.analysis.inspection import TableRow, routing_tables
from moe_train.analysis.report.inspection import inspection_page
from moe_train.analysis.report.pages import check_name, write_page
from moe_train.analysis.survey import kept_apart, survey
from moe_train.data.sampler import evenly_spaced
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.inference.model_choice import open_model
from moe_train.inference.opened_model import OpenedModel
from moe_train.inference.samples import Data, in_batches, stores_of
from moe_train.loading.frozen_model import frozen_model
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.tracking.notices import without_controls


class Inspection(NamedTuple):
    tokens: dict[str, int]  # by data set
    layers: list[TableRow]
    experts: list[TableRow]
    pairs: list[TableRow]
    report: Path


def inspect(
    model: str | os.PathLike[str],
    data: Data,
    *,
    against: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] = "inspection.html",
    tokens: int = 8192,
    seq_len: int | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
) -> Inspection:
    """Study an MoE's routing, and write the report, as `moe-train inspect` does.

    Args:
        model: a run, a checkpoint, a transformers folder, or a hub id at `revision`.
        data: a file, folder, glob or hub dataset, or a list of them to compare.
        against: another model with the same tokenizer and MoE layers.
        tokens: about how many to take of each data set, evenly spaced.
    """
    check_name(path := user_path(out))
    if tokens < 1:
        raise UserError(f"tokens must be at least 1, not {tokens}")
    opened, other = open_model(model, revision), open_model(against) if against else None
    if other and other.tokenizer.get_vocab() != opened.tokenizer.get_vocab():
        raise UserError(f"{against} has another tokenizer than {model}, so no token is the same")
    stores = stores_of(opened, data, seq_len, text_field, encoding)
    length = opened.config.data.seq_len
    models = [_with_experts(own) for own in (opened, other) if own]
    batches = {}
    for name, store in stores.items():
        batches[name] = in_batches(evenly_spaced([store], length, tokens // length), length)
        for own in models:  # so that both have the tokens in one order
            batches[name] = kept_apart(own, batches[name])
    ours, *theirs = ({name: survey(own, batches[name]) for name in stores} for own in models)

    @cache
    def spell(token: int) -> str:
        text = opened.tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return without_controls(str(text))

    tables = routing_tables(ours, spell, theirs[0] if theirs else None)
    page = inspection_page(str(model), str(against) if against else None, ours, tables, spell)
    return Inspection(page["tokens"], *tables, write_page("inspection.html", page, path))


def _with_experts(opened: OpenedModel) -> PreTrainedModel:
    model = frozen_model(opened.saved, opened.ranks.device, may_stream=True)
    if not moe_layers(model):
        raise UserError(f"{opened.saved.name} is a dense model, and has no routing to inspect")
    return model
