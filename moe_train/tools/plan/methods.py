"""The ways to fine-tune that `plan` compares, as overrides of the user's config."""

import json

from moe_train.config.schema import Config
from moe_train.config.training import ALL_EXPERTS, WITHOUT_LORA, TrainConfig
from moe_train.config.tree import Tree

_RANK = 16


def fine_tuning_methods(config: Config) -> dict[str, tuple[str, ...]]:
    """They keep any rank, targets and format that the user gave."""
    model, train = config.model, config.train
    if not model.pretrained or (config.extension and config.extension.trains_alone):
        return {}
    in_part = _resets(train, {"freeze": [], **ALL_EXPERTS})
    plain = ("model.quantize=null",) * bool(model.quantize)
    lora = *in_part, f"train.lora.rank={train.lora.rank or _RANK}"
    return {
        "full": (*in_part, *_resets(train, WITHOUT_LORA), *plain),
        "lora": (*lora, *plain),
        "qlora": (*lora, f"model.quantize={model.quantize or 'nf4'}"),
    }


def _resets(train: TrainConfig, values: Tree) -> tuple[str, ...]:
    """For those of the keys that are not at their defaults."""
    given = train.model_dump(exclude_defaults=True)
    return tuple(f"train.{key}={json.dumps(values[key])}" for key in values if key in given)
