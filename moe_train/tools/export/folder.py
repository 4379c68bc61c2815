"""Writes the folder. It gets its files only once they have been read back and checked."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_train.checkpoint.catalog import open_trained
from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError, UserError
from moe_train.extras import import_extra
from moe_train.files import flush_to_disk
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.hf.export_forms import Form
from moe_train.models.hf.layer import observe_layers
from moe_train.tools.export.card import model_card
from moe_train.tools.export.config_files import write_configs, write_tokenizer
from moe_train.tools.export.logit_check import compare_logits
from moe_train.tools.export.runtimes import verdicts
from moe_train.training.precision import DTYPES


class Exported(NamedTuple):
    dir: Path
    architecture: str  # the class that loads it
    needs_import: str | None  # of `moe_train.auto`, and why
    difference: float  # the largest between the reloaded logits and the checkpoint's
    mlflow_uri: str | None
    runtimes: dict[str, str]  # whether each computes the same logits: "yes", or "no" and why


def export_folder(
    run: str | os.PathLike[str], out: Path, dtype: str, shard_bytes: int, mlflow: bool
) -> Exported:
    checkpoint = open_trained(run)
    folder = RunFolder(checkpoint.folder.absolute().parent.parent)
    if mlflow and not folder.is_run():
        raise UserError(f"{run} is not inside its run folder, so its MLflow run is unknown")
    ours, read = checkpoint.skeleton(), checkpoint.reader()
    biases = (name for name, _ in ours.named_buffers() if name.endswith("selection_bias"))
    form = architecture_of(ours.config).export_form(biased=any(read(name).any() for name in biases))
    if form is None:
        raise UserError(
            f"{run} trained gates beside a frozen model, which has not changed; open it with "
            "moe_train.load_model"
        )
    target = empty_model(copy.deepcopy(form.config), trusted=ours.is_custom_code())
    with _drafted(out) as draft:
        _write_weights(draft, _tensors(target, form, read, DTYPES[dtype]), shard_bytes)
        write_configs(draft, target, ours.generation_config, DTYPES[dtype])
        write_tokenizer(draft, checkpoint.tokenizer())
        runtimes = verdicts(form, own_tokenizer=not checkpoint.config().model.pretrained)
        observe_layers(target)  # so that its idle experts can be counted
        card = model_card(checkpoint, draft.name, target, form.obstacle, runtimes)
        (draft / "README.md").write_text(card, encoding="utf-8")
        difference = compare_logits(checkpoint, draft, DTYPES[dtype])
    uri = None
    if mlflow:
        from moe_train.tracking.mlflow_model import log_model

        uri = log_model(folder, out, ours=bool(form.obstacle))
    return Exported(out, type(target).__name__, form.obstacle, difference, uri, runtimes)


def export_onnx(run: str | os.PathLike[str], out: Path) -> Exported:
    write = import_extra("moe_train.tools.export.onnx_file", "onnx").write_onnx
    checkpoint = open_trained(run)
    with _drafted(out) as draft:
        difference = write(checkpoint, draft)
    return Exported(out, "model.onnx", None, difference, None, {})


@contextmanager
def _drafted(out: Path) -> Iterator[Path]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists already, since that may be a mount point.
        place = out if out.exists() else out.parent
        with tempfile.TemporaryDirectory(dir=place, prefix=".export-") as scratch:
            (draft := Path(scratch, out.name)).mkdir()
            yield draft
            for path in draft.rglob("*"):
                if path.is_file():  # safetensors, for one, lets only the owner read its files
                    path.chmod(draft.stat().st_mode & 0o666)
                flush_to_disk(path)  # which may be the first to find the disk full
            out.mkdir(exist_ok=True)
            # Last the file without which nothing loads the folder.
            last = ("config.json", "model.onnx")
            for path in sorted(draft.iterdir(), key=lambda path: path.name in last):
                path.rename(out / path.name)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {out}: {error}. Nothing was kept; make room, or choose another folder"
        ) from error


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
