"""What an export reports."""

from pathlib import Path
from typing import NamedTuple


class Rounding(NamedTuple):
    """What 16 bits or fewer cost, against the model's weights in fp32."""

    logit_error: float  # the root mean square, on random tokens
    logit_spread: float  # those logits' standard deviation, for scale
    # None without LoRA. The first is the length of the exported change along LoRA's, and the
    # second that of their difference, both as shares of the length of LoRA's.
    lora_kept: float | None
    lora_error: float | None


class Exported(NamedTuple):
    """What `moe_train.export` has written, and what its checks found."""

    dir: Path
    architecture: str  # the class that loads it, or the file
    needs_import: str | None  # of `moe_train.auto`, and why
    difference: float  # the largest between the reloaded logits and the model's
    mlflow_uri: str | None
    runtimes: dict[str, str]  # whether each computes the same logits: "yes", or "no" and why
    dtype: str = "fp32"  # or the `quant_method` of an export in its pretrained model's format
    rounding: Rounding | None = None  # None in fp32
    base: str | None = None  # the model that an adapter goes on
    in_full: tuple[str, ...] = ()  # the modules that an adapter replaces whole
    # The share of a fine-tune's change to the weights that the export has. None for a model from
    # scratch, and in 16 bits if the weights that the run started from cannot be read.
    kept: float | None = None
    widened: str | None = None  # why it is in fp32, though the pretrained model is not
    tokenization: str | None = None  # how that of a GGUF file was checked
    # The length of what rounding has added across the training's change, as a share of that
    # change's length. None in fp32, and where `kept` is.
    noise: float | None = None
    unchecked_blocks: int = 0  # a large model's last ones, which the check of logits left out
    mtp_heads: int = 0  # that the run trained, and the export has
    # What transformers must find among `_keys_to_ignore_on_load_unexpected` to load those heads, if
    # the class lacks it.
    mtp_pattern: str | None = None
    hub_url: str | None = None  # of the repository that it was pushed to
