"""Writes model.gguf, by running llama.cpp's converter on a checked transformers folder."""

import logging
import subprocess
import sys
from pathlib import Path

from moe_train.errors import UserError
from moe_train.exporting.draft import drafted
from moe_train.exporting.folder import form_of, write_folder
from moe_train.exporting.gguf_check import check_tokens, require_a_check
from moe_train.exporting.gguf_tokenizer import add_sentencepiece, splits_as_gpt2
from moe_train.exporting.llama_cpp import find_tokenizer_program
from moe_train.exporting.result import Exported
from moe_train.exporting.runtimes import obstacle, verdict
from moe_train.extras import import_extra
from moe_train.loading.source import ModelSource
from moe_train.patching import CONVERTER_WITH_GPT2_SPLITTING
from moe_train.progress import progress

logger = logging.getLogger(__name__)

_FILE = "model.gguf"
_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_SHARD_BYTES = 500_000_000
_REMEDIES = {
    "is not supported": "Update llama.cpp if it has since added this family, or use --format hf",
    "pre-tokenizer was not recognized": "Update llama.cpp, which must know this tokenizer",
    "No module named": "Give the whole of llama.cpp's source folder, and install what it imports",
}


def export_gguf(source: ModelSource, out: Path, dtype: str | None, converter: Path) -> Exported:
    """Write the file, which appears only once its tokens have been checked."""
    import_extra("sentencepiece", "gguf")  # the converter imports it even for other tokenizers
    form = form_of(source)
    if fault := obstacle("llama.cpp", form):
        raise UserError(
            f"llama.cpp cannot run this model: {fault}. Use --format hf; "
            "docs/export.md says what to train for llama.cpp"
        )
    tokenizer = source.tokenizer()
    program = find_tokenizer_program(converter)
    require_a_check(tokenizer, program)
    if source.checkpoint:
        has_chats = source.checkpoint.manifest.state["has_chats"]
    else:
        has_chats = bool(tokenizer.chat_template)
    with drafted(out) as draft:
        merged = draft.with_name(f"{draft.name}-merged")
        merged.mkdir()
        exported = write_folder(source, form, merged, dtype, _SHARD_BYTES)
        add_sentencepiece(merged, tokenizer, source)
        patch = ["-c", CONVERTER_WITH_GPT2_SPLITTING] if splits_as_gpt2(tokenizer) else []
        options = [
            f"--outfile={draft / _FILE}",
            f"--outtype={_TYPES[exported.dtype]}",
            f"--model-name={out.name}",
        ]
        logger.info("converting with %s", converter)
        _convert([sys.executable, *patch, converter, merged, *options])
        tokenization = check_tokens(draft / _FILE, tokenizer, has_chats, program)
    return exported._replace(
        dir=out,
        architecture=_FILE,
        runtimes={"llama.cpp": verdict("llama.cpp", form)},
        tokenization=tokenization,
    )


@progress("converting to GGUF")
def _convert(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = lines[-1] if lines and done.returncode > 0 else f"status {done.returncode}"
        remedy = next(
            (fix for sign, fix in _REMEDIES.items() if sign in cause),
            "To see all of its output, run it yourself on an export in --format hf",
        )
        raise UserError(f"llama.cpp's converter failed, so nothing was kept ({cause}). {remedy}")
