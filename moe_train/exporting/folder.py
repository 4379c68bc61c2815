"""Writes a transformers folder, with any adapters merged."""

import copy
from pathlib import Path

from torch import Tensor

from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.exporting.card import model_card
from moe_train.exporting.config_files import write_configs, write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.logit_check import checkpoint_logits, compare_logits, reloaded_logits
from moe_train.exporting.result import Exported, Rounding
from moe_train.exporting.rounding import LEAST_KEPT, Survivals, survivals
from moe_train.exporting.runtimes import verdicts
from moe_train.exporting.tensors import ExportedTensors
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model
from moe_train.models.hf.export_forms import ExportForm
from moe_train.models.hf.layer import observe_layers
from moe_train.records import DTYPES

_MTP = "num_mtp_layers"


def export_folder(
    checkpoint: Checkpoint, out: Path, dtype: str | None, shard_bytes: int, mlflow: bool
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


def form_of(checkpoint: Checkpoint) -> ExportForm:
    ours = checkpoint.skeleton()
    biases = (name for name, _ in ours.named_buffers() if name.endswith("selection_bias"))
    biased = any(checkpoint.unmerged(name).any() for name in biases)
    if (form := architecture_of(ours.config).export_form(biased)) is None:
        raise UserError(
            f"{checkpoint.folder} trained gates beside a frozen model, which has not changed; "
            "open it with moe_train.load_model"
        )
    if checkpoint.original and checkpoint.original.carried and hasattr(form.trained, _MTP):
        setattr(form.config, _MTP, getattr(form.trained, _MTP))  # their weights go with it
    return form


def write_folder(
    checkpoint: Checkpoint, form: ExportForm, folder: Path, dtype: str | None, shard_bytes: int
) -> Exported:
    """Into an empty folder, which is then read back and checked."""
    ours, original = checkpoint.skeleton(), checkpoint.original
    target = empty_model(copy.deepcopy(form.config), trusted=ours.is_remote_code())
    tensors = ExportedTensors(checkpoint, form, target, dtype)
    surviving = None if tensors.is_exact else survivals(checkpoint, tensors.rounded)
    widened = None
    if surviving and not dtype and checkpoint.config().is_fine_tune:
        widened = _reason_to_widen(surviving.least_kept)
    if widened:
        tensors = ExportedTensors(checkpoint, form, target, "fp32")
        surviving = None
    write_weights(folder, tensors, shard_bytes)
    write_configs(folder, target, ours.generation_config, DTYPES[tensors.precision], original)
    write_tokenizer(folder, checkpoint.tokenizer(), original)
    logits, narrowest = reloaded_logits(folder, ours, original), DTYPES[tensors.precision]
    difference = compare_logits(logits, checkpoint_logits(checkpoint, tensors.rounded), narrowest)
    rounding = _rounding(checkpoint, logits, surviving) if surviving else None
    kept = surviving.least_kept if surviving else exactly_kept(checkpoint)
    runtimes = verdicts(form, has_new_tokenizer=not checkpoint.config().model.pretrained)
    observe_layers(target)  # so that its idle experts can be counted
    card = model_card(checkpoint, folder.name, target, form.obstacle, runtimes)
    (folder / "README.md").write_text(card, encoding="utf-8")
    return Exported(
        dir=folder,
        architecture=type(target).__name__,
        needs_import=form.obstacle,
        difference=difference,
        mlflow_uri=None,
        runtimes=runtimes,
        dtype=tensors.precision,
        rounding=rounding,
        kept=kept,
        widened=widened,
    )


def exactly_kept(checkpoint: Checkpoint) -> float | None:
    """Give `Exported.kept` for an export in fp32."""
    return 1.0 if checkpoint.config().is_fine_tune else None


def _reason_to_widen(kept: float | None) -> str | None:
    if kept is None:
        return "16 bits may round the training away, and the run's first weights cannot be read"
    if kept < LEAST_KEPT:
        return f"16 bits would keep only {kept:.1%} of the training's change"
    return None


def _rounding(checkpoint: Checkpoint, logits: Tensor, surviving: Survivals) -> Rounding:
    """`logits` are the export's."""
    exact = checkpoint_logits(checkpoint)
    error = (logits - exact).square().mean().sqrt()
    lora_kept, lora_error = surviving.lora or (None, None)
    return Rounding(float(error), float(exact.std()), lora_kept, lora_error)
