"""Sizes far beyond real input, past which it is refused. docs/limits.md states them."""

ROW_CHARS = 2**27  # in a line or a cell of a structured file
ROW_VALUES = 2**22  # in a row's lists and objects
CHAT_CHARS, CHAT_TURNS = 2**22, 10_000

CONFIG_BYTES = 2**24
CONFIG_DEPTH = 32
CONFIG_VALUES = 200_000  # with YAML's aliases expanded

# Past these, even a model without memory takes minutes or gigabytes to build.
LAYERS = 2**11
ROUTED_EXPERTS = 2**24  # in all layers together
WIDTH = 2**20  # of the residual stream or a head, and the number of heads
SEQUENCE_LENGTH = BPE_VOCABULARY = 2**24

SWEEP_GRID = 10_000  # configs

# An archive may expand to the first size, or by the ratio if that is more.
ARCHIVE_BYTES, ARCHIVE_RATIO = 2**27, 500
