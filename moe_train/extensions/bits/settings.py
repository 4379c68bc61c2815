"""What a model of bits asks of the rest of a config. It imports no torch."""

from moe_train.config.bits import BitsConfig
from moe_train.config.schema import Config
from moe_train.errors import first_that_holds


def settle(config: Config) -> None:
    """Raise a ValueError if the config conflicts with bits, or has settings for them in vain."""
    data = config.data
    objective = config.objective
    if data.tokenizer != "bits":
        if not config.run.init_from and data.bits.model_dump() != BitsConfig().model_dump():
            raise ValueError("data.bits has no effect without data.tokenizer=bits")
        return
    conflicts = {
        "data.seq_len must be at least 10 for bits: a view's token, and a byte": data.seq_len < 10,
        "objective.max_noise is a bit's chance to flip; choose it up to 0.5": (
            (objective.max_noise or 0) > 0.5
        ),
        "objective.mask_rate covers no position of a row; raise it, or data.seq_len": (
            objective.name == "masked" and objective.mask_rate * (data.seq_len - 1) < 1
        ),
    }
    if conflict := first_that_holds(conflicts):
        raise ValueError(conflict)
