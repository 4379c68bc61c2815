"""The config under which a model is used on one process. Every function returns a new one."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from moe_train.config.batching import Batching, plan_batching
from moe_train.config.data import SourceConfig
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.config.schema import Config
from moe_train.config.validation import validate
from moe_train.data.given_rows import is_stored_rows
from moe_train.data.modality import FileOptions, modality_of
from moe_train.engines.distributed.ranks import local_device
from moe_train.errors import UserError
from moe_train.inference.loaded_source import LoadedSource
from moe_train.loading.source import ModelSource
from moe_train.models.attention import KERNELS
from moe_train.models.hf.sizes import first_size
from moe_train.models.rope import longest_sequence
from moe_train.offload.lender import check_offload
from moe_train.training.precision import best_precision, fastest_precision

logger = logging.getLogger(__name__)

# Tokens times the hidden size, in one pass on a CPU. More would be hardly any faster.
_CPU_ACTIVATIONS = 2**21


def settings_for(
    source: ModelSource, dtype: Precision | None = None, offload: OffloadChoice = "auto"
) -> Config:
    """Return a run's config at its checkpoint, or that of a run that began from any other model.

    Its `train.precision` is `dtype`, or else the model's default. Its `model.offload` is the one
    given, since the run's own was for training, and perhaps for another machine.
    """
    if isinstance(source, LoadedSource) and offload != "auto":
        raise UserError("a loaded model stays where it was loaded; give offload= to load_model")
    check_offload(offload, local_device())
    if source.checkpoint:
        config = source.checkpoint.config().at(source.checkpoint.manifest.step)
    else:
        config = validate({"model": {"pretrained": source.name}})
        default_length = config.data.seq_len
        config.data.seq_len = min(default_length, longest_sequence(source.config) or default_length)
    config = config.model_copy(deep=True)
    config.train.precision = _precision(source, dtype)
    config.model.offload = offload
    config.train.fp32_warmup_steps = 0
    config.train.sequence_parallel = 1
    if config.model.attention in KERNELS:  # which this machine or this precision may lack
        config.model.attention = "auto"
    return config


def _precision(source: ModelSource, dtype: Precision | None) -> Precision:
    if isinstance(source, LoadedSource):
        if dtype:
            raise UserError("a loaded model computes as it was loaded; give dtype= to load_model")
        # Without an autocast, a model from elsewhere computes in the dtype of its weights.
        return source.record.precision if source.record else "fp32"
    if dtype:
        return dtype
    device = local_device()
    precision = default_precision(source, device)
    if device.type == "cpu" and precision not in ("fp32", fastest_precision(device)):
        logger.info("computing in %s, as the run did; --dtype fp32 is faster here", precision)
    return precision


def default_precision(source: ModelSource, device: torch.device) -> Precision:
    """Return the precision of a run's last validation, or the fastest that suits another model."""
    if source.checkpoint is None:
        stored = source.dtype()
        if stored == "fp32" or (stored == "fp16" and device.type == "cuda"):
            return stored  # bf16 would round its weights, and with them a short fine-tune
        return fastest_precision(device)
    config = source.checkpoint.config()
    if max(1, source.checkpoint.manifest.step) <= config.train.fp32_warmup_steps:
        return "fp32"
    if config.train.precision in ("auto", "fastest"):
        return best_precision(device, config.model.dtype)
    return config.train.precision


def batching_for(source: ModelSource, config: Config, device: torch.device) -> Batching:
    """Return the run's micro-batches, cut down on a CPU to those that take little memory."""
    sequences = plan_batching(config, 1).micro_batch_size
    if device.type == "cpu":
        hidden_size = first_size(source.config.get_text_config(), "hidden_size", otherwise=1)
        sequences = min(sequences, _CPU_ACTIVATIONS // (hidden_size * config.data.seq_len))
    return Batching(ranks=1, micro_batch_size=max(1, sequences), accumulation=1)


def with_seq_len(config: Config, source: ModelSource, seq_len: int) -> Config:
    if modality_of(config.data).shapes_model:
        raise UserError(f"{source.name} keeps its run's sequence length; drop --seq-len")
    longest = longest_sequence(source.config)
    if longest and seq_len > longest:
        raise UserError(f"--seq-len is {seq_len}, but the model takes at most {longest}")
    tree = config.model_dump(mode="json")
    tree["data"]["seq_len"] = seq_len
    return validate(tree)


def with_plain_loss(config: Config) -> Config:
    """Return the config with the next-token loss, if its own needs a second model or samples."""
    if not (config.objective.uses_frozen_model or config.objective.samples_batches):
        return config
    tree = config.model_dump(mode="json")
    tree["objective"] = {}
    tree["data"]["pairs"] = False
    return validate(tree)


def with_validation_data(config: Config, paths: Sequence[str], options: FileOptions) -> Config:
    """Return the config with those paths as `data.val`."""
    if not paths:
        raise UserError("the data is empty; give some text")
    tree = config.model_dump(mode="json")
    data = tree["data"]
    trained_on = next(iter(config.data.train.values()), SourceConfig(path=list(paths)))
    modality = modality_of(config.data)
    data |= modality.settings_for_new_data(config.data, trained_on, options)
    if modality.shapes_model or len(paths) == 1:  # such a model's data is one source
        data["val"] = {"path": list(paths)}
    else:
        data["val"] = dict(zip(data_set_names(paths), paths, strict=True))
    data["text_field"] = options.text_field or data["text_field"]
    data["encoding"] = options.encoding or data["encoding"]
    data["chat_template"] = None  # the model's tokenizer has it already
    return validate(tree)


def data_set_names(paths: Sequence[str]) -> list[str]:
    """Return a name for each path's metrics: its file's, or numbered if any name is unusable."""
    names = [
        "rows" if is_stored_rows(path) else re.sub(r"[^\w-]+", "_", path.name.partition(".")[0])
        for path in map(Path, paths)
    ]
    usable = set(names) - {"", *SourceConfig.model_fields}
    if len(usable) == len(names):
        return names
    return [f"{name}_{number}" for number, name in enumerate(names, 1)]
