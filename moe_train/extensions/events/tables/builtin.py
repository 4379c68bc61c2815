"""A real table that every machine has: the statements of the running Python's library."""

import ast
import hashlib
import math
import warnings
from collections.abc import Iterator

import pyarrow as pa

from moe_train.config.events import BUILTIN_EVENTS
from moe_train.data.readers.builtin import library_code
from moe_train.extensions.events.tables.files import Chunk, Table, Wanted, find_columns

_COLUMNS = ["module", "position", "statement", "depth", "log_length"]


class Statements(Table):
    place = f"{BUILTIN_EVENTS}, statement"

    def __init__(self, wanted: Wanted) -> None:
        self._names = find_columns(_COLUMNS, wanted, BUILTIN_EVENTS)

    def chunks(self) -> Iterator[Chunk]:
        rows = [row for code in sorted(set(library_code())) for row in _rows(code)]
        columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
        cells = {column: pa.array(columns[name]) for column, name in self._names.items()}
        yield Chunk(list(range(1, len(rows) + 1)), cells)


def _rows(code: str) -> Iterator[tuple[str, ...]]:
    """Yield the statements. `log_length` is the logarithm of the length of one's first line."""
    module = hashlib.sha256(code.encode()).hexdigest()[:12]
    lines = code.split("\n")
    with warnings.catch_warnings(action="ignore"):  # about the library's own escapes
        tree = ast.parse(code)
    for position, (node, depth) in enumerate(_statements(tree, 0)):
        length = math.log(max(1, len(lines[node.lineno - 1].strip())))
        yield module, str(position), type(node).__name__, str(depth), f"{length:.4f}"


def _statements(node: ast.AST, depth: int) -> Iterator[tuple[ast.stmt, int]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, depth
        if not isinstance(child, ast.expr):
            yield from _statements(child, depth + isinstance(child, ast.stmt))
