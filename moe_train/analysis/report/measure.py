"""Chooses the metric by which several runs can be ranked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from moe_train.config.schema import Config
from moe_train.errors import UserError

# These keys of `data` leave the validation text as it is.
_NOT_OF_THE_TEXT = ("seed", "seq_len", "tokenizer", "vocab_size")


class Measure(NamedTuple):
    metric: str
    title: str
    higher_is_better: bool = False

    def cost(self, value: float) -> float:
        """Turn a value of the metric into one of which less is better."""
        return -value if self.higher_is_better else value

    @classmethod
    def named(cls, text: str) -> Self:
        """Read `val/NAME`, or `val/NAME:max` for a metric of which more is better."""
        metric = text.removesuffix(":max")
        if not metric.startswith("val/"):
            raise UserError(f"the metric must be val/NAME or val/NAME:max, not {text}")
        return cls(metric, metric, metric != text)


LOSS = Measure("val/loss", "validation loss")
BITS_PER_BYTE = Measure("val/bits_per_byte", "bits per byte")
_REWARD = Measure("val/reward", "reward", higher_is_better=True)
# For objectives whose loss changes with their settings.
_OF_AN_OBJECTIVE = {
    "distill": Measure("val/lm_loss", "next-token loss"),
    "dpo": Measure("val/reward_accuracy", "reward accuracy", higher_is_better=True),
}


def shared_measure(configs: Sequence[Config]) -> Measure | None:
    """Return a metric that means the same in all the runs, if they have one."""

    def agree(aspect: Callable[[Config], object]) -> bool:
        return all(aspect(config) == aspect(configs[0]) for config in configs)

    if not agree(_validation_text):
        return None
    if not agree(_tokenizer):
        return BITS_PER_BYTE if all(map(_has_bits_per_byte, configs)) else None
    is_same_loss = agree(lambda config: config.objective.model_dump())
    if any(config.objective.samples_batches for config in configs):
        if agree(lambda config: config.reward_settings) and configs[0].reward_settings:
            return _REWARD
        return LOSS if is_same_loss and not configs[0].objective.reward else None
    if is_same_loss:
        return LOSS
    if agree(lambda config: config.objective.name):
        return _OF_AN_OBJECTIVE.get(configs[0].objective.name)
    return None


def _validation_text(config: Config) -> object:
    """Return the settings that decide which text is scored."""
    settings = config.data.model_dump(exclude={*_NOT_OF_THE_TEXT, "train"})
    held_out_of = None if config.data.val else _training_text(config)
    return settings, held_out_of, config.model.connections.unscored


def _training_text(config: Config) -> object:
    return config.data.model_dump(include={"train"}, exclude={"train": {"__all__": {"weight"}}})


def _tokenizer(config: Config) -> object:
    """Return the settings that decide the tokenizer, which `bpe` trains on the run's own text."""
    data = config.data
    if data.tokenizer != "bpe":
        return data.tokenizer
    return config.run.init_from or (data.vocab_size, _training_text(config))


def _has_bits_per_byte(config: Config) -> bool:
    return config.objective.name == "causal" and config.extension is None
