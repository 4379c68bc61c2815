"""The ways to fine-tune that `plan` compares, as overrides of the user's config."""

from collections.abc import Mapping

from moe_train.config.schema import Config

_RANK = 16


def fine_tuning_methods(config: Config) -> dict[str, tuple[str, ...]]:
    """They keep any rank, targets and format that the user gave."""
    model, train = config.model, config.train
    if not model.pretrained or model.connections.kind == "heads":
        return {}
    in_part = {"train.freeze=[]": train.freeze, "train.only_experts=null": train.only_experts}
    in_part |= {
        f"train.{key}=null": getattr(train, key) for key in ("select_experts", "selected_experts")
    }
    adapted = {"train.lora=null": train.lora.rank, "train.unfreeze=[]": train.unfreeze}
    quantized = {"model.quantize=null": model.quantize}
    lora = *_needed(in_part), f"train.lora.rank={train.lora.rank or _RANK}"
    return {
        "full": _needed(in_part | adapted | quantized),
        "lora": (*lora, *_needed(quantized)),
        "qlora": (*lora, f"model.quantize={model.quantize or 'nf4'}"),
    }


def _needed(resets: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(override for override, value in resets.items() if value)
