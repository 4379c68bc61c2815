"""Keeps the password of the user's MLflow server out of everything that is printed."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast
from urllib.parse import quote, unquote

_STARS = "***"
# Each has the secret as its last group. Users leave `/`, `#` and `@` unescaped in a password.
_IN_URI = (
    re.compile(r"(://[^/:]*:)(.*)(?=@)"),
    re.compile(r"(https?://)([^/:]+)(?=@[^@]*$)"),  # a token in the user's place
    re.compile(r"(?i)((?:pass(?:word|wd)?|pwd|token|secret|key)(?:=|%3D))([^&]+)"),
)
_IN_TEXT = re.compile(r"(://[^/:@\s]*:)[^/\s]*(?=@)")


def masked_uri(uri: str) -> str:
    if uri.startswith("sqlite:"):  # only a path
        return uri
    for pattern in _IN_URI:
        uri = pattern.sub(rf"\1{_STARS}", uri)
    return uri


def without_password(text: str) -> str:
    """Mask the password by its value, since a library may quote it anywhere, or only in part."""
    for secret in sorted(_secrets(), key=len, reverse=True):
        # A short one only as a word of its own, or little would be left to read.
        edge = r"(?!(?<=\w)\w)" if len(secret) < 4 else ""
        text = re.sub(f"{edge}{re.escape(secret)}{edge}", _STARS, text)
    return _IN_TEXT.sub(rf"\1{_STARS}", text)  # that of an artifact store, for one


def _secrets() -> set[str]:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    found = {os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")}
    if masked_uri(uri) != uri:
        found |= {match[2] for pattern in _IN_URI for match in pattern.finditer(uri)}
    found |= {unquote(secret) for secret in found}
    found |= {part for secret in found for part in re.split(r"[/?#@:;]", secret)}
    return {
        spelling
        for secret in found - {""}
        for spelling in (secret, quote(secret), quote(secret, ""), repr(secret)[1:-1])
    }


class _Masked(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):  # a log on a full disk must not keep the run from its server
            self._stream.write(without_password(text))
            self._stream.flush()
        return len(text)


@contextmanager
def printing_no_password(to: TextIO) -> Iterator[None]:
    """Send whatever is printed or logged meanwhile to that stream, masked."""
    masked = cast(TextIO, _Masked(to))
    with redirect_stdout(masked), redirect_stderr(masked):
        yield
