"""A job's empty model, for which a pretrained one's weights and tokenizer are never fetched."""

from pathlib import Path

from transformers import PreTrainedModel

from moe_train.config.fields import Precision
from moe_train.config.schema import Config
from moe_train.files import anchored
from moe_train.loading.transformers_source import Pretrained
from moe_train.records import DTYPES
from moe_train.training.setup.origin import FromCheckpoint, Origin


def planned_model(config: Config, origin: Origin) -> PreTrainedModel:
    return origin.model(
        config, None if _is_from_files(config, origin) else origin.tokenizer(config)
    )


def planned_dtype(config: Config, origin: Origin) -> Precision | None:
    """For `model.dtype`: that of the weights if they are in a folder here, or else the config's."""
    model = config.model
    if model.dtype or not _is_from_files(config, origin):
        return model.dtype
    name = anchored(str(model.pretrained))
    if any(Path(name).glob("*.safetensors")):
        return origin.dtype()
    files = Pretrained(name, model.pinned_revision, model.trust_remote_code)
    declared = files.config.dtype or files.config.get_text_config().dtype
    return (
        "bf16" if declared == DTYPES["bf16"] else "fp16" if declared == DTYPES["fp16"] else "fp32"
    )


def _is_from_files(config: Config, origin: Origin) -> bool:
    return bool(config.model.pretrained) and not isinstance(origin, FromCheckpoint)
