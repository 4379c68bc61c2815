"""Writes a transformers folder, with any adapters merged."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError, UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.hf.export_forms import Form
from moe_train.models.hf.layer import observe_layers
from moe_train.tools.export.card import model_card
from moe_train.tools.export.config_files import write_configs, write_tokenizer
from moe_train.tools.export.draft import drafted
from moe_train.tools.export.logit_check import checkpoint_logits, compare_logits, reloaded_logits
from moe_train.tools.export.result import Exported
from moe_train.tools.export.rounding import rounding_cost
from moe_train.tools.export.runtimes import verdicts
from moe_train.training.precision import DTYPES


def export_folder(
    checkpoint: Checkpoint, out: Path, dtype: str, shard_bytes: int, mlflow: bool
) -> Exported:
    folder = RunFolder(checkpoint.folder.absolute().parent.parent)
    if mlflow and not folder.is_run():
        raise UserError(
            f"{checkpoint.folder} is not inside its run folder, so its MLflow run is unknown"
        )
    form = form_of(checkpoint)
    with drafted(out) as draft:
        done = write_folder(checkpoint, form, draft, dtype, shard_bytes)._replace(dir=out)
    if mlflow:
        from moe_train.tracking.mlflow_model import log_model

        return done._replace(mlflow_uri=log_model(folder, out, ours=bool(form.obstacle)))
    return done


def form_of(checkpoint: Checkpoint) -> Form:
    ours = checkpoint.skeleton()
    biases = (name for name, _ in ours.named_buffers() if name.endswith("selection_bias"))
    biased = any(checkpoint.unmerged(name).any() for name in biases)
    if (form := architecture_of(ours.config).export_form(biased)) is None:
        raise UserError(
            f"{checkpoint.folder} trained gates beside a frozen model, which has not changed; "
            "open it with moe_train.load_model"
        )
    return form


def write_folder(
    checkpoint: Checkpoint, form: Form, folder: Path, dtype: str, shard_bytes: int
) -> Exported:
    """Into an empty folder, which is then read back and checked."""
    ours, read = checkpoint.skeleton(), checkpoint.reader()
    target = empty_model(copy.deepcopy(form.config), trusted=ours.is_custom_code())
    _write_weights(folder, _tensors(target, form, read, DTYPES[dtype]), shard_bytes)
    write_configs(folder, target, ours.generation_config, DTYPES[dtype])
    write_tokenizer(folder, checkpoint.tokenizer())
    logits = reloaded_logits(folder, ours)
    difference = compare_logits(logits, checkpoint_logits(checkpoint, DTYPES[dtype]), DTYPES[dtype])
    rounding = None if dtype == "fp32" else rounding_cost(checkpoint, logits, DTYPES[dtype])
    runtimes = verdicts(form, own_tokenizer=not checkpoint.config().model.pretrained)
    observe_layers(target)  # so that its idle experts can be counted
    card = model_card(checkpoint, folder.name, target, form.obstacle, runtimes)
    (folder / "README.md").write_text(card, encoding="utf-8")
    name = type(target).__name__
    return Exported(folder, name, form.obstacle, difference, None, runtimes, dtype, rounding)


def _tensors(
    target: PreTrainedModel, form: Form, read: Callable[[str], Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Under the names, and in the pieces, that the family has on the hub."""
    parameters, wanted = dict(target.named_parameters()), own_tensors(target)
    # A stored tensor may join several of one module's.
    for _, names in groupby(wanted, key=_joined_within):
        tensors = {name: form.tensor(read, name, wanted[name].shape) for name in names}
        for name in tensors.keys() & parameters:  # a router's state stays in fp32
            tensors[name] = tensors[name].to(dtype)
            if not tensors[name].isfinite().all():
                raise TrainingError(f"{name} is not finite in {dtype}, so nothing was exported")
        for name, tensor in revert_weight_conversion(target, tensors).items():
            yield name, tensor.clone(memory_format=torch.contiguous_format)


def _joined_within(name: str) -> str:
    """The part of a block that a tensor belongs to, such as `model.layers.3.self_attn`."""
    return found[0] if (found := re.match(r".*?\.\d+\.\w+", name)) else name


def _write_weights(folder: Path, tensors: Iterator[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > shard_bytes:
            flush()
            held = 0
        pending[name], held, total = tensor, held + tensor.nbytes, total + tensor.nbytes
    flush()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        part = f"-{number + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = (folder / str(number)).rename(folder / f"model{part}.safetensors")
        files |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
