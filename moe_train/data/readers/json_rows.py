"""Rows of JSON Lines and of JSON arrays, read as a stream."""

import json
import re
from pathlib import Path
from typing import TextIO

from moe_train import limits
from moe_train.data.readers.json_values import check_values
from moe_train.data.readers.rows import Records
from moe_train.data.readers.streams import lines_of, too_long
from moe_train.errors import UserError

_READ_CHARS, _MOST_READ_CHARS = 2**16, 2**24
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]|\Z")
# Where each punctuation mark between rows may stand, and where it leads.
_STEPS = {
    ("outside", "["): "before row",
    ("before row", "]"): "outside",
    ("after row", ","): "before row",
    ("after row", "]"): "outside",
}


def read_json_lines(text: TextIO, path: Path) -> Records:
    for number, line in enumerate(lines_of(text, path), 1):
        # Concatenated files leave byte-order marks inside.
        if line := line.lstrip("\ufeff").strip():
            place = f"{path}, line {number}"
            check_values(line, place)
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken(place, error) from error
            yield row, place


def read_json(text: TextIO, path: Path) -> Records:
    """Yield the rows of arrays, or rows one after another, however they are laid out over lines.

    ijson would refuse the NaN that Python writes, and turn half of a surrogate pair into "?".
    """
    decode = json.JSONDecoder().raw_decode
    buffer = ""
    end = 0
    line = 1
    state = "outside"
    while found := _NOT_SPACE.search(buffer, end):
        line += buffer.count("\n", end, start := found.start())
        if (state, found[0]) in _STEPS:
            state = _STEPS[state, found[0]]
            end = start + 1
            continue
        try:
            if state == "after row":
                raise json.JSONDecodeError("expected ',' or ']' after a row", buffer, start)
            row, end = decode(buffer, start)
        except json.JSONDecodeError as error:
            # Only a fault at the very end of the buffer may be a row that is cut short.
            cut = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if cut and len(buffer) - start > limits.ROW_CHARS:
                raise too_long(f"{path}, line {line}") from error
            # Doubling keeps the retries on one long row few.
            wanted = min(max(_READ_CHARS, len(buffer) - start), _MOST_READ_CHARS)
            if cut and (more := text.read(wanted)):
                check_values(buffer[start:], f"{path}, line {line}")
                buffer = buffer[start:] + more
                end = 0
            elif found[0] or state != "outside":
                line += buffer.count("\n", start, error.pos)
                raise _broken(f"{path}, line {line}", error) from error
            else:
                return
        except (ValueError, RecursionError) as error:
            raise _broken(f"{path}, line {line}", error) from error
        else:
            yield row, f"{path}, line {line}"
            line += buffer.count("\n", start, end)
            state = "outside" if state == "outside" else "after row"


def _broken(place: str, error: Exception) -> UserError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return UserError(f"{place}: broken JSON ({reason}); mend or remove the row")
