"""Keeps the user's passwords out of all that is printed, and out of the config that is sent."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast
from urllib.parse import quote, unquote, urlsplit

_STARS = "***"
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "WANDB_API_KEY")
_URI_VARIABLES = ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL")
# Each has the secret as its last group. Users leave `/`, `#` and `@` unescaped in a password.
_IN_URI = (
    re.compile(r"(://[^/:]*:)(.*)(?=@)"),
    re.compile(r"(https?://)([^/:]+)(?=@[^@]*$)"),  # a token in the user's place
    re.compile(r"(?i)((?:pass(?:word|wd)?|pwd|token|secret|key)(?:=|%3D))([^&]+)"),
)
_IN_TEXT = re.compile(r"(://[^/:@\s]*:)[^/\s]*(?=@)")
_FREE_FORM = ("args", "chat_template_kwargs")  # keys whose content only the user's code knows
_SECRET_NAME = re.compile(r"(?i)pass(word|wd|code)|pwd|secret|(^|_)(pin|key|token)$")


def masked_uri(uri: str) -> str:
    if uri.startswith("sqlite:"):  # only a path
        return uri
    for pattern in _IN_URI:
        uri = pattern.sub(rf"\1{_STARS}", uri)
    return uri


def without_login(url: str) -> str:
    """Return a web address that still opens, without its user, its password and its query."""
    parts = urlsplit(masked_uri(url))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


def without_secrets(value: Any, name: str = "", is_free_form: bool = False) -> Any:
    """Return a copy of a config, or of its value of that name, that may leave the machine.

    No name tells that a webhook's address is a secret, so all text in free-form keys is masked.
    """
    if isinstance(value, dict):
        return {
            key: without_secrets(item, key, is_free_form or key in _FREE_FORM)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(item, name, is_free_form) for item in value]
    if is_free_form and (isinstance(value, str) or _SECRET_NAME.search(name)):
        return _STARS
    return masked_uri(value) if isinstance(value, str) and "://" in value else value


def without_password(text: str) -> str:
    """Mask the password by its value, since a library may quote it anywhere, or only in part."""
    for secret in sorted(_secrets(), key=len, reverse=True):
        # A short one only as a word of its own, or little would be left to read.
        edge = r"(?!(?<=\w)\w)" if len(secret) < 4 else ""
        text = re.sub(f"{edge}{re.escape(secret)}{edge}", _STARS, text)
    return _IN_TEXT.sub(rf"\1{_STARS}", text)  # that of an artifact store, for one


def _secrets() -> set[str]:
    found = {os.environ.get(name, "") for name in _SECRET_VARIABLES}
    for uri in (os.environ.get(name, "") for name in _URI_VARIABLES):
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
