"""Checks on sample text that llama.cpp gives a GGUF file's text the tokens that training did."""

import json
import subprocess
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from moe_train.data.chat.template import Chat, ChatTemplate
from moe_train.data.tokenizer import encode, start_ids
from moe_train.errors import UserError
from moe_train.exporting.llama_cpp import TOKENIZE

_TEXT = (
    "The Tide isn't HIGH yet, they'll say: 1234567 boats, 3.14 knots & $20,000...\n\n"
    "def f(x):\n\treturn  {'a': x_1}  # two   spaces\n    \n"
    "Où est le café? Größe, Привет, 你好世界, こんにちは, مرحبا, 🦙!"
)
_QUESTION = {"role": "user", "content": "When is high tide?"}
_ANSWER = {"role": "assistant", "content": "At noon."}
_BY_HAND = "Use --format hf; llama.cpp's converter takes that, if you accept other tokens"


def require_a_check(tokenizer: PreTrainedTokenizerBase, program: str | None) -> None:
    """Refuse a tokenizer that needs llama.cpp's program to check it, if that is missing."""
    if program is None and not _is_plain_bpe(tokenizer):
        raise UserError(
            f"llama.cpp may split text otherwise than this tokenizer, so the export needs "
            f"{TOKENIZE} to check it. Put that on the PATH; it comes with any build of llama.cpp, "
            "such as conda-forge's or Homebrew's"
        )


def _is_plain_bpe(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether it merges bytes, and has no rule that the converter's sample could miss."""
    if not tokenizer.is_fast:
        return False
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    has_odd_tokens = any(
        token["lstrip"] or token["rstrip"] or token["single_word"]
        for token in rules["added_tokens"]
    )
    return (
        rules["model"]["type"] == "BPE"
        and (rules["decoder"] or {}).get("type") == "ByteLevel"
        and rules["normalizer"] in (None, {"type": "NFC"})
        and not has_odd_tokens
    )


def check_tokens(
    gguf: Path, tokenizer: PreTrainedTokenizerBase, has_chats: bool, program: str | None
) -> str:
    """Raise an error if the tokens differ, and otherwise say how they were checked."""
    if program is None:
        return f"byte-level BPE that the converter knows; with {TOKENIZE} on the PATH it is run too"
    expected = start_ids(tokenizer) + encode(tokenizer, [_TEXT])[0]
    _compare(tokenizer, expected, _tokenize(program, gguf, _TEXT))
    if has_chats:
        text = ChatTemplate(tokenizer).render(Chat([_QUESTION, _ANSWER, _QUESTION]), prompting=True)
        [expected] = encode(tokenizer, [text], keep_special=True)
        _compare(tokenizer, expected, _tokenize(program, gguf, text, "--no-bos"))
    return f"{TOKENIZE} splits sample text{' and a chat' * has_chats} as training did"


def _tokenize(program: str, gguf: Path, text: str, *options: str) -> list[int]:
    command = [program, "--model", str(gguf), "--stdin", "--ids", "--no-escape", *options]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
        raise UserError(
            f"{program} cannot read the converted file, so nothing was kept "
            f"({'; '.join(last_lines)}). Use a llama.cpp as new as its converter"
        )
    ids: list[int] = json.loads(done.stdout)
    return ids


def _compare(tokenizer: PreTrainedTokenizerBase, expected: list[int], actual: list[int]) -> None:
    if actual == expected:
        return
    pairs = enumerate(zip(expected, actual, strict=False))
    first = next((place for place, (a, b) in pairs if a != b), min(len(expected), len(actual)))
    ours, theirs = (tokenizer.convert_ids_to_tokens(ids[first:][:4]) for ids in (expected, actual))
    raise UserError(
        f"llama.cpp splits text into other tokens than training did, {theirs} for {ours}, so "
        f"nothing was kept. {_BY_HAND}"
    )
