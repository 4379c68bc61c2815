"""Real text that every machine has: the running Python's library and its language reference."""

import os
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}


def library_code() -> Iterator[str]:
    """Yield one document for each module of the standard library, without its tests."""
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        # The config folder and module describe how this one interpreter was built.
        subfolders[:] = [s for s in subfolders if s not in _NOT_LIBRARY and "config-" not in s]
        for name in names:
            if name.endswith(".py") and not name.startswith("_sysconfigdata"):
                with tokenize.open(Path(folder, name)) as file:
                    yield file.read()


def language_reference() -> Iterator[str]:
    """Yield one document for each help topic.

    Long topics quote short ones whole, which would put validation text into training. So a
    paragraph stays only in the shortest topic that has it.
    """
    from pydoc_data.topics import topics

    seen: set[str] = set()
    for topic in sorted(topics.values(), key=lambda text: (len(text), text)):
        paragraphs = [paragraph.strip("\n") for paragraph in topic.split("\n\n")]
        yield "\n\n".join(text for text in paragraphs if text not in seen)
        seen.update(text for text in paragraphs if len(text) > 40)


CORPORA: dict[str, Callable[[], Iterator[str]]] = {
    "builtin:code": library_code,
    "builtin:reference": language_reference,
}
