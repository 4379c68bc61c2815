"""Tiny base models with a chat template whose tokens they never learnt, or do not have."""

import json
from pathlib import Path

import torch

from moe_train.data.tokenizer import named_tokenizer
from tests.support.families import saved, stock

ROLE, STOP = 257, 258
_TEMPLATE = (
    "{% for m in messages %}{{ '<role>' + m.role[0] + m.content + '<stop>' }}{% endfor %}"
    "{% if add_generation_prompt %}<role>a{% endif %}"
)


def chat_tokenizer(folder, *added):
    """The byte tokenizer, then `<role>`, `<stop>` and any others."""
    tokenizer = named_tokenizer("bytes")
    tokenizer.add_tokens(["<role>", "<stop>", *added], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()


def base_with_untrained_tokens(family, folder="base", **options):
    """Its last three output rows are all but the same."""
    model = stock(saved(family, **options))
    with torch.no_grad():
        head = model.get_output_embeddings().weight
        head[ROLE:] = head[ROLE] + 1e-3 * head[:3]
    model.to(options.get("dtype")).save_pretrained(folder)
    return chat_tokenizer(folder)


def write_chats(path="chats.jsonl"):
    turns = [{"user": f"{number}?", "assistant": "yes"} for number in range(60)]
    chats = [[{"role": role, "content": text} for role, text in x.items()] for x in turns]
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return Path(path).absolute()
