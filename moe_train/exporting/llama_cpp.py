"""Finds llama.cpp's converter, which its makers publish only with its source, and its programs."""

import os
import shutil
from pathlib import Path

from moe_train.errors import UserError
from moe_train.files import user_path

_SCRIPT = "convert_hf_to_gguf.py"
_VARIABLE = "MOE_TRAIN_LLAMA_CPP"
TOKENIZE = "llama-tokenize"
_FIX = (
    "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, which needs no building, "
    f"and give that folder with --llama-cpp or {_VARIABLE}"
)


def find_converter(source: str | os.PathLike[str] | None) -> Path:
    """Look for the converter in the given source folder, in the environment's, or on the PATH."""
    if folder := source or os.environ.get(_VARIABLE):
        script = user_path(folder) / _SCRIPT
        if not script.is_file():
            raise UserError(f"{folder} has no {_SCRIPT}. {_FIX}")
        return script.resolve()
    if found := shutil.which(_SCRIPT):
        return Path(found).resolve()
    raise UserError(f"a GGUF export needs llama.cpp's {_SCRIPT}. {_FIX}")


def find_tokenizer_program(converter: Path) -> str | None:
    """Look for `llama-tokenize` in a build beside the converter, and then on the PATH."""
    built = shutil.which(TOKENIZE, path=converter.parent / "build" / "bin")
    return built or shutil.which(TOKENIZE)
