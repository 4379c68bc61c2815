"""Counts how TRL's chat templates fare: python -m benchmarks.chat_templates

tests/data/chat/test_real_templates.py holds each rendering, and each difference, to the rules.
"""

import re
from collections import Counter

from moe_train.cli.table import print_table
from tests.support.templates import (
    CONVERSATIONS,
    TRL_TEMPLATES,
    by_transformers,
    encodings,
    tokenizer_of,
    tools_for,
)


def outcomes(name: str) -> list[str]:
    tokenizer = tokenizer_of(name)
    encoded = dict(encodings(tokenizer))
    found = ["templates", *("rendered" if case in encoded else "refused" for case in CONVERSATIONS)]
    if not re.search(r"{%-?\s*generation\s*-?%}", tokenizer.chat_template):
        return found
    for case, (ids, trained, _) in encoded.items():
        messages = CONVERSATIONS[case]
        options = {"tools": tools_for(messages), "return_assistant_tokens_mask": True}
        if not (theirs := by_transformers(tokenizer, messages, ids, **options)):
            found.append("with marks: transformers fails, or renders the row otherwise")
            continue
        pairs = set(zip(map(bool, trained), map(bool, theirs["assistant_masks"]), strict=False))
        sides = {(True, False): "we score more", (False, True): "they score more"}
        differences = " and ".join(text for pair, text in sides.items() if pair in pairs)
        found.append(f"with marks: {differences or 'the same mask'}")
    return [*found, "templates with marks"]


if __name__ == "__main__":
    counts = Counter(outcome for name in TRL_TEMPLATES for outcome in outcomes(name))
    print_table([[outcome, f"{count:,}"] for outcome, count in sorted(counts.items())])
