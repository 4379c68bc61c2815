"""The `data.bits` section."""

from moe_train.config.fields import Count, Fraction, Section


class BitsConfig(Section):
    compress_prob: Fraction = 0.5
    """With `data.tokenizer: bits`, the probability that a sequence is run-length encoded."""
    compress_warmup: Count = 100
    """Steps over which `compress_prob` rises from 0, along a cosine."""
