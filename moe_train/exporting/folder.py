"""Writes a transformers folder, with any adapters merged."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.checkpoint.original import ORIGINAL
from moe_train.checkpoint.weight_writer import write_weights
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.exporting.card import model_card
from moe_train.exporting.config_files import restore_quantization, write_configs, write_tokenizer
from moe_train.exporting.draft import drafted
from moe_train.exporting.formats import QUANTIZED
from moe_train.exporting.logit_check import (
    compare_logits,
    heads_pattern,
    reloaded_logits,
    reopened,
    source_logits,
)
from moe_train.exporting.quantized import quantized_base, require_survival, write_quantized
from moe_train.exporting.result import Exported, Rounding
from moe_train.exporting.rounding import (
    LEAST_KEPT,
    Rounded,
    Survival,
    Survivals,
    exactly_kept,
    is_fine_tune,
    survivals,
)
from moe_train.exporting.runtimes import verdicts, verdicts_as_published
from moe_train.exporting.streaming import blocks_that_fit
from moe_train.exporting.tensors import ExportedTensors
from moe_train.loading.original import Original
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.views import Reconfigured
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.hf.export_forms import ExportForm
from moe_train.models.hf.layer import observe_layers
from moe_train.models.mtp.heads import head_counts
from moe_train.progress import progress
from moe_train.records import DTYPES
from moe_train_kernels.machine import keep_freed_memory

_PIECE_BYTES = 2**25  # above those of the weights' pieces, whose memory is then used again


class _Written(NamedTuple):
    """A folder whose files have been written and read back."""

    folder: Path
    model: PreTrainedModel  # an empty one, of the class that loads it
    weights: ModelSource  # the source's model, with the values that the files are to have
    logits: Tensor  # of the files
    precision: str  # whose tolerance the check has


def export_folder(
    source: ModelSource,
    out: Path,
    dtype: str | None,
    shard_bytes: int,
    mlflow: bool,
    allow_loss: bool,
) -> Exported:
    """Write the folder, which appears only once it has been checked."""
    mlflow_run = _run_folder_of(source) if mlflow else None
    source = source.with_heads()
    form = form_of(source)
    with drafted(out) as draft:
        if dtype == QUANTIZED:
            exported = _write_quantized_folder(source, draft, allow_loss)
        else:
            exported = write_folder(source, form, draft, dtype, shard_bytes)
    if mlflow_run is None:
        return exported._replace(dir=out)
    from moe_train.tracking.mlflow_model import log_model

    uri = log_model(mlflow_run, out, ours=bool(form.obstacle))
    return exported._replace(dir=out, mlflow_uri=uri)


def _run_folder_of(source: ModelSource) -> RunFolder:
    if source.checkpoint is None:
        raise UserError(f"{source.name} is not a run, so it has none in MLflow; drop --mlflow")
    if (run := source.checkpoint.run_folder()) is None:
        checkpoint = source.checkpoint.folder
        raise UserError(f"{checkpoint} is not inside its run folder, so its MLflow run is unknown")
    return run


def form_of(source: ModelSource) -> ExportForm:
    """Return the form in which a model is exported, or refuse one that has none."""
    source.check()
    biases = [name for name in own_tensors(source.outline) if name.endswith(".selection_bias")]
    is_biased = any(source.read(name).any() for name in biases)
    form = architecture_of(source.config).export_form(is_biased)
    if form is None:
        raise UserError(
            f"{source.name} trained gates beside a frozen model, which has not changed; open it "
            "with moe_train.load_model"
        )
    return form


def write_folder(
    source: ModelSource, form: ExportForm, folder: Path, dtype: str | None, shard_bytes: int
) -> Exported:
    """Write a model into an empty folder, and then read it back and check its logits."""
    keep_freed_memory(_PIECE_BYTES)
    with _original_of(source, folder) as original:
        target = source.build(form.config)
        has_carried_heads = (
            original and original.carried and hasattr(form.trained, "num_mtp_layers")
        )
        if has_carried_heads:  # the weights of its multi-token prediction go with it
            target.config.num_mtp_layers = form.trained.num_mtp_layers
        tensors = ExportedTensors(source, form, target, original, dtype)
        survived = None if tensors.is_exact else survivals(source, Rounded(source, tensors.rounded))
        widened = None
        if survived and dtype is None and is_fine_tune(source):
            widened = _reason_to_widen(survived.worst)
        if widened:
            tensors = ExportedTensors(source, form, target, original, "fp32")
            survived = None

        with progress("writing the weights"):
            write_weights(folder, tensors, shard_bytes)
        narrowest = DTYPES[tensors.precision]
        write_configs(folder, target, source.outline.generation_config, narrowest, original)
        write_tokenizer(folder, source.tokenizer(), original)
        with progress("reading the export back"):
            logits = reloaded_logits(folder, source, original)
    written = _Written(folder, target, Rounded(source, tensors.rounded), logits, tensors.precision)
    has_new_tokenizer = isinstance(source, RunSource) and not source.settings.model.pretrained
    runtimes = verdicts(form, has_new_tokenizer)
    return _finish(source, written, survived, form.obstacle, runtimes)._replace(widened=widened)


def _write_quantized_folder(source: ModelSource, folder: Path, allow_loss: bool) -> Exported:
    """Write a model in its pretrained one's format, and measure what the files have of it."""
    base = quantized_base(source)
    target = source.skeleton()
    with _original_of(source, folder) as original:
        write_configs(folder, target, source.outline.generation_config, base.config.dtype, original)
        write_tokenizer(folder, source.tokenizer(), original)
    restore_quantization(folder, base.stated_settings())
    write_quantized(source, base, folder)

    files = reopened(folder, source)
    survived = survivals(source, files)
    if is_fine_tune(source) and not allow_loss:
        require_survival(survived.worst)
    # transformers cannot load all of these formats on a CPU, so our own reader does.
    logits = source_logits(files, blocks_that_fit(source.outline))
    written = _Written(folder, target, Reconfigured(files, source.config), logits, "fp32")
    exported = _finish(source, written, survived, None, verdicts_as_published())
    return exported._replace(dtype=str(base.weights.method))


def _finish(
    source: ModelSource,
    written: _Written,
    survived: Survivals | None,
    obstacle: str | None,
    runtimes: dict[str, str],
) -> Exported:
    """Check a folder's logits, and write its card. `survived` is None if nothing was rounded."""
    block_count = blocks_that_fit(source.outline)
    expected = source_logits(written.weights, block_count)
    difference = compare_logits(written.logits, expected, DTYPES[written.precision])
    rounding = None
    kept = exactly_kept(source)
    noise = None
    if survived:
        rounding = _rounding(written.logits, source_logits(source, block_count), survived)
        kept, noise = survived.worst or (None, None)
    heads = head_counts(source.config).total
    exported = Exported(
        dir=written.folder,
        architecture=type(written.model).__name__,
        needs_import=obstacle,
        difference=difference,
        mlflow_uri=None,
        runtimes=runtimes,
        dtype=written.precision,
        rounding=rounding,
        kept=kept,
        noise=noise,
        unchecked_blocks=len(blocks_of(source.outline)) - block_count,
        mtp_heads=heads,
        mtp_pattern=heads_pattern(written.model, written.folder) if heads else None,
    )
    observe_layers(written.model)  # so that its idle experts can be counted
    card = model_card(source, written.model, exported)
    (written.folder / "README.md").write_text(card, encoding="utf-8")
    return exported


@contextmanager
def _original_of(source: ModelSource, folder: Path) -> Iterator[Original | None]:
    """Yield what the export takes from the pretrained model's files, which a run has kept."""
    if source.checkpoint:
        yield source.original
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        kept = Path(scratch, ORIGINAL)
        source.keep_original(kept)
        # Files that have only just been written need no check.
        yield Original(kept, check_file=lambda *_: None) if kept.exists() else None


def _reason_to_widen(survival: Survival | None) -> str | None:
    if survival is None:
        return "16 bits may round the training away, and the run's first weights cannot be read"
    if survival.kept < LEAST_KEPT:
        return f"16 bits would keep only {survival.kept:.1%} of the training's change"
    return None


def _rounding(exported_logits: Tensor, exact_logits: Tensor, survived: Survivals) -> Rounding:
    return Rounding(
        logit_error=float((exported_logits - exact_logits).square().mean().sqrt()),
        logit_spread=float(exact_logits.std()),
        lora_kept=survived.lora.kept if survived.lora else None,
        lora_error=survived.lora.error if survived.lora else None,
    )
