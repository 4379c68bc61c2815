"""A file of completions, which is also the record of how far its job has come."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from moe_train.config.tree import Tree, differences
from moe_train.data.given_rows import as_json
from moe_train.errors import UserError, first_line
from moe_train.files import write_atomically, writing
from moe_train.sampling.rows import PromptRow

COMPLETIONS = "completions"
REWARDS = "rewards"
CUT_OFF = "cut_off"

# A job's settings that are digests, whose values would tell a user nothing.
_DIGESTS = {"model": "another model", "rows": "other rows, or another chat template"}
_START_ANEW = "give another --out, or delete it to start anew"


def json_line(record: dict[str, Any]) -> bytes:
    """Return a row as a line of JSON Lines. Half of a surrogate pair stays an escape."""
    text = json.dumps(record, ensure_ascii=False, default=as_json)
    return text.encode(errors="backslashreplace") + b"\n"


def check_record(row: PromptRow, added: Iterable[str]) -> None:
    """Refuse a row that could not be written back whole, with those columns added."""
    for name, cell in row.record.items():
        if name in added:
            fault = "would be replaced"
        elif fault_of_json := _fault_of_json(cell):
            fault = f"cannot be written as JSON ({fault_of_json})"
        else:
            continue
        raise UserError(
            f"{row.place}: its column {name!r} {fault}; data.rename.{name}=null leaves it out"
        )


def _fault_of_json(cell: object) -> str | None:
    try:
        json_line({"": cell})
    except (TypeError, ValueError, RecursionError) as error:
        return first_line(error).partition(";")[0]
    return None


class CompletionsFile:
    """JSON Lines that only grow. A hidden file beside them holds the settings of their job."""

    def __init__(self, path: Path, file: BinaryIO, added: tuple[str, ...]) -> None:
        self.path = path
        self._file = file
        self._added = added
        self._job_path = path.with_name(f".{path.name}.job")

    def begin(self, job: Tree, rows: Iterator[PromptRow]) -> int:
        """Return how many rows are done. A file from any other job is refused, and left alone."""
        if not os.fstat(self._file.fileno()).st_size:
            write_atomically(self._job_path, json.dumps(job, indent=1))
            return 0
        self._check_job(json.loads(json.dumps(job)))
        done = 0
        for number, line in self._lines():
            row = next(rows, None)
            is_last = not line.endswith(b"\n")
            if row and self._holds(line, row, job["samples"]):
                done += 1
                if is_last:
                    self._append(b"\n")
                    break
            elif row and is_last and _is_start_of(line, row):
                with writing(self.path):
                    self._file.truncate(self._file.tell() - len(line))
                break
            else:
                raise UserError(
                    f"{self.path}, line {number} is not what this job wrote there; to go on, "
                    "remove that line and those after it. Or give another --out"
                )
        return done

    def add(self, row: PromptRow, columns: dict[str, Any]) -> None:
        self._append(json_line(row.record | columns))

    def flush_to_disk(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def records(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for _, line in self._lines())

    def _append(self, data: bytes) -> None:
        with writing(self.path):
            self._file.write(data)
            self._file.flush()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return ((number, line) for number, line in enumerate(self._file, 1) if line.strip())

    def _check_job(self, job: Tree) -> None:
        try:
            earlier = json.loads(self._job_path.read_bytes())
        except (FileNotFoundError, ValueError):
            earlier = None
        if not isinstance(earlier, dict):
            raise UserError(
                f"{self.path} exists, and has no {self._job_path.name} beside it to show that it "
                f"is this job's; {_START_ANEW}"
            )
        changes = differences(earlier, job)
        settings = [
            f"{key}={before!r:.60}, not {now!r:.60}"
            for key, (before, now) in changes.items()
            if key not in _DIGESTS
        ]
        # A setting such as the system prompt changes the rows too, and says more.
        if causes := settings or [_DIGESTS[key] for key in _DIGESTS if key in changes]:
            raise UserError(
                f"{self.path} was begun with {causes[0]}; go on as it was begun, {_START_ANEW}"
            )

    def _holds(self, line: bytes, row: PromptRow, samples: int) -> bool:
        """Return whether a line is that row, with a value of each added column for each sample."""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return False
        if not isinstance(record, dict):
            return False
        added = [record.pop(name, None) for name in self._added]
        is_whole = all(isinstance(values, list) and len(values) == samples for values in added)
        return is_whole and _in_order(record) == _in_order(json.loads(json_line(row.record)))


def _in_order(record: dict[str, Any]) -> str:
    """Return a form to compare, in which NaN equals NaN and the order of keys plays no part."""
    return json.dumps(record, sort_keys=True)


def _is_start_of(line: bytes, row: PromptRow) -> bool:
    """Return whether it is the row's line, cut short. A power cut may leave zeros for its end."""
    written = line.rstrip(b"\0")
    opening = json_line(row.record | {COMPLETIONS: []}).removesuffix(b"]}\n")
    return opening.startswith(written) or written.startswith(opening)


@contextmanager
def open_completions(path: Path, added: tuple[str, ...]) -> Iterator[CompletionsFile]:
    """Open the file, which no other job can meanwhile. `added` names the job's columns."""
    with writing(path):
        file = path.open("a+b")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"another job is writing {path}; let it end, or stop it") from error
        yield CompletionsFile(path, file, added)
