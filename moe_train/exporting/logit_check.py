"""Reads an exported model back, and compares its logits with those of the model that it is of."""

import copy
import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel

from moe_train.engines.distributed.capacity import usable_memory
from moe_train.errors import TrainingError, first_line
from moe_train.exporting.config_files import needs_eager_experts
from moe_train.exporting.streaming import blocks_that_fit, stream_weights
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.original import Original
from moe_train.loading.source import ModelSource
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.views import Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import cast_parameters
from moe_train.models.counts import size_of
from moe_train.models.hf.wrappers import causal_lm_of, is_text_only
from moe_train.models.mtp.file_keys import keys_of_heads, pattern_to_add
from moe_train.models.mtp.heads import HeadCounts, head_counts, set_head_counts
from moe_train.models.transformer.routed_lm import register_auto_classes
from moe_train.progress import progress

logger = logging.getLogger(__name__)

_SEQUENCES = 16
_LENGTH = 8
# Of the logits' spread. In 16 bits, a factor that was folded into a weight rounds it differently.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SHARE_OF_MEMORY = 0.1


@torch.no_grad()
def sample_logits(model: PreTrainedModel) -> Tensor:
    """Return a model's logits for random inputs, which are the same at every call."""
    generator = torch.Generator().manual_seed(0)
    inputs = architecture_of(model.config).random_inputs((_SEQUENCES, _LENGTH), generator)
    logits: Tensor = causal_lm_of(model)(**inputs, use_cache=False).logits
    return logits


@progress("checking the export")
def source_logits(source: ModelSource, block_count: int) -> Tensor:
    """Return the `sample_logits`, in fp32, of a source that is cut after that many blocks."""
    source.check()
    merged = Merged(source)
    config = copy.deepcopy(merged.config)
    set_head_counts(config, HeadCounts())
    model = merged.build(config)
    cast_parameters(model, torch.float32)
    architecture_of(model.config).equip(model, source.tokenizer)
    if needs_eager_experts(source.outline):
        model.set_experts_implementation("eager")
    stream_weights(model, merged.decoded, block_count)
    return sample_logits(model)


def is_large(source: ModelSource, more_bytes: int = 0) -> bool:
    """Return whether a model is too large for a check to hold all of it in fp32."""
    return 4 * size_of(source.outline) + more_bytes >= _SHARE_OF_MEMORY * usable_memory()


def reopened(folder: Path, source: ModelSource) -> TransformersSource:
    """Open the folder that a source was written to."""
    trusted = source.outline.is_remote_code()
    return TransformersSource(str(folder), None, trusted, wrapped=is_text_only(source.config))


def reloaded_logits(folder: Path, source: ModelSource, original: Original | None) -> Tensor:
    """Return the `sample_logits`, in fp32, of the folder that a source was written to."""
    register_auto_classes()
    carried_bytes = original.carried_bytes() if original and original.carried else 0
    if is_large(source, 2 * carried_bytes):
        logger.info("the model is large, so it is checked a block at a time")
        return source_logits(reopened(folder, source), blocks_that_fit(source.outline))
    reloaded, report = architecture_of(source.config).auto_class.from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=source.outline.is_remote_code(),
        use_safetensors=True,
        output_loading_info=True,
    )
    count = head_counts(source.config).total
    if carried_bytes or count:  # the files have more than the class loads
        del report["unexpected_keys"]
    if is_text_only(source.config):  # and they may have had less, outside the text model
        report["missing_keys"] &= source.outline.state_dict().keys()
    if faults := {kind: sorted(keys) for kind, keys in report.items() if keys}:
        raise TrainingError(f"transformers does not load the export whole: {faults}")
    # A head that the pretrained model had keeps its keys, whichever class can load those.
    if count and not (original and keys_of_heads(reloaded, original.carried)):
        _load_heads(reloaded, folder)
    return sample_logits(reloaded)


def _load_heads(model: PreTrainedModel, folder: Path) -> None:
    """Have transformers load the MTP heads of a folder's model, as `generate` does."""
    if pattern := heads_pattern(model, folder):
        model._keys_to_ignore_on_load_unexpected = [pattern]
    try:
        MtpModel.from_pretrained(model)
    except RuntimeError as error:
        raise TrainingError(
            f"transformers does not load the export's MTP heads: {first_line(error)}"
        ) from error


def heads_pattern(model: PreTrainedModel, folder: Path) -> str | None:
    """Return the pattern that transformers lacks to find a folder's MTP heads, if any."""
    keys = WeightFiles(ModelFiles(str(folder))).headers
    return pattern_to_add(model, keys_of_heads(model, keys))


def compare_logits(actual: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> float:
    """Refuse an export in `dtype` whose logits are wrong, or return their largest difference."""
    by_sequence = (actual - expected).abs().flatten(1).amax(1)
    # A near-tie in routing may flip, and spoil a sequence. A wrong weight spoils most.
    if not by_sequence.quantile(0.75) <= _TOLERANCES[dtype] * expected.std():
        raise TrainingError(
            f"the export's logits differ from the model's by up to {by_sequence.max():.2g}, so it "
            "was not kept"
        )
    return float(by_sequence.max())
