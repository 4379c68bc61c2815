"""`moe_train.load_model` and `moe_train.load_tokenizer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.arguments import PathName, type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.errors import UserError, first_line
from moe_train.inference.loaded_source import LOAD_RECORDS, LoadedSource, LoadRecord
from moe_train.inference.settings import default_precision
from moe_train.loading.files.model_files import ADAPTER_CONFIG
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_source
from moe_train.loading.placement import Placement
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.transforms import Recipe, transformed_model
from moe_train.loading.views import AllModalities
from moe_train.models.held_weights import encodings, supplied
from moe_train.models.moe.experts import INITIAL
from moe_train.offload.lender import check_offload, lender_of, lent_names
from moe_train.patching import attach
from moe_train.records import DTYPES

_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


@type_checked
def load_model(
    run: PathName,
    device: str | int | torch.device = "cpu",
    *,
    dtype: Precision | torch.dtype | None = None,
    merge: bool | None = None,
    offload: OffloadChoice = "none",
    revision: str | None = None,
) -> PreTrainedModel:
    """Return any model as a transformers causal LM, in evaluation mode.

    Unless it is merged, its weights stay as they are stored and its adapters stay apart, until
    `save_pretrained` merges them. What was trained requires gradients, and all else is frozen.

    Args:
        run: a run, a checkpoint, a transformers or peft folder, or a hub id at `revision`.
        dtype: what it computes in. A 16-bit one rounds wider weights, and so freezes them. By
            default fp32 for a run, an adapter or with `merge`, and else the fastest that suits it.
        merge: return a model of transformers' own modules instead, all trainable, with any adapters
            merged and every weight in `dtype`. By default, only for a run with adapters on weights
            in fp32, where merging rounds nothing and takes no more memory.
        offload: where its frozen weights live, as `model.offload` says for a run. With `none` it
            has its own copy of each. Offloaded ones stay frozen, and the model cannot be moved.
    """
    device = _checked_device(device)
    chosen = _precision_named(dtype)
    check_offload(offload, device)
    if merge and offload != "none":
        raise UserError(
            f"merged weights are in no file; leave out merge=True or offload={offload!r}"
        )
    source = open_source(run, revision)
    if merge is None:
        merge = offload == "none" and chosen in (None, "fp32") and _merges_at_no_cost(source)
    if merge:
        precision = held_in = chosen or "fp32"
    else:
        precision = chosen or default_precision(source, device)
        held_in = chosen or ("fp32" if source.checkpoint or source.added else precision)
    whole = AllModalities(source)
    placement = Placement(device, offload)
    model = materialize(whole, DTYPES[held_in], placement, plain=merge, packed=False)
    record = LOAD_RECORDS[model] = LoadRecord(source, precision, merge, _tokenizer_now(source))
    if merge:
        return model
    if held_in == "fp32":  # 16 bits would round most updates away
        _unfreeze_trained(model, source)
    if _needs_merging(model, source) or lent_names(model):
        _merge_on_saving(model, record)
    if lender := lender_of(model):
        lender.watch_writes()
    return model


@type_checked
def load_tokenizer(run: PathName, *, revision: str | None = None) -> PreTrainedTokenizerBase:
    """Return the tokenizer of a run, a checkpoint, a transformers or peft folder, or a hub id."""
    return open_source(run, revision).tokenizer()


def _merges_at_no_cost(source: ModelSource) -> bool:
    return bool(source.checkpoint and source.added and _is_in_fp32(source))


def _is_in_fp32(source: ModelSource) -> bool:
    return source.dtype() == "fp32" and not source.is_quantized


def _tokenizer_now(source: ModelSource) -> PreTrainedTokenizerBase | UserError:
    """Read the tokenizer while its files are there. An error waits until it is needed."""
    try:
        return source.tokenizer()
    except UserError as error:
        return error


def _checked_device(name: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a torch without CUDA raises the second
        raise UserError(f"cannot use the device {name}: {first_line(error)}") from error


def _precision_named(dtype: Precision | torch.dtype | None) -> Precision | None:
    if not isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in _PRECISIONS:
        raise UserError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype}")
    return _PRECISIONS[dtype]  # type: ignore[return-value]


def _unfreeze_trained(model: PreTrainedModel, source: ModelSource) -> None:
    """Unfreeze what a run trained, or an adapter's factors, or else all of a model in fp32.

    Weights in 16 bits stay frozen, since they would round most updates away.
    """
    if isinstance(source, RunSource):
        recipe = Recipe.as_stored(source.with_heads(), training=source.settings)
        trained = _trainable_names(transformed_model(recipe))
    elif source.added:
        trained = {name for name in source.added if not name.endswith(INITIAL)}
    else:
        trained = _trainable_names(source.outline) if _is_in_fp32(source) else set()
    trained -= set(lent_names(model))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)


def _trainable_names(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def _needs_merging(model: PreTrainedModel, source: ModelSource) -> bool:
    """Return whether transformers would load another model from the tensors as they are.

    It gives a folder one dtype, and beside frozen weights in 16 bits would round the trained ones.
    """
    is_mixed = len({parameter.dtype for parameter in model.parameters()}) > 1
    has_stand_ins = encodings(model) or supplied(model)
    return bool(source.added or has_stand_ins or (source.checkpoint and is_mixed))


def _merge_on_saving(model: PreTrainedModel, record: LoadRecord) -> None:
    """Make `save_pretrained` write a plain model, from the weights as they are then, exactly."""

    def save_merged(
        model: PreTrainedModel,
        save_directory: PathName,
        *args: Any,
        state_dict: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        if Path(save_directory, ADAPTER_CONFIG).exists():
            raise UserError(
                f"{save_directory} holds an adapter, which every loader would add to these merged "
                "weights again; save to another folder"
            )
        source = LoadedSource(model, record)
        if state_dict is not None:  # which a trainer has gathered from its ranks
            source.state_dict = state_dict
        plain = materialize(source, DTYPES[source.dtype()], plain=True)
        plain.save_pretrained(save_directory, *args, **options)

    def refuse_merged(_: nn.Module, state_dict: Mapping[str, Tensor], *__: object) -> None:
        added = record.source.added
        if added and not any(name.endswith(tuple(added)) for name in state_dict):
            raise UserError(
                "these weights are merged, and this model would add its adapters to them again; "
                "load their folder instead, or this model with merge=True"
            )

    attach(model, save_pretrained=save_merged)
    model.register_load_state_dict_pre_hook(refuse_merged)
