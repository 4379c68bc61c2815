"""Sizes far beyond real input, past which it is refused. docs/limits.md states them."""

ROW_CHARS = 2**27  # in a line or a cell of a structured file

CONFIG_BYTES = 2**24
CONFIG_DEPTH = 32
CONFIG_VALUES = 200_000  # with YAML's aliases expanded

# An archive may expand to the first size, or by the ratio if that is more.
ARCHIVE_BYTES, ARCHIVE_RATIO = 2**27, 500
