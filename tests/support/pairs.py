"""Preference pairs, short enough for the tiny models."""

import json
import random
from pathlib import Path

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def pairs(count, seed=0):
    """The better answer to a number is made of its digits, and the worse one of letters."""
    rng = random.Random(seed)

    def turn(role, alphabet):
        return [{"role": role, "content": "".join(rng.choices(alphabet, k=rng.randint(2, 7)))}]

    sides = {
        "prompt": ("user", "0123456789"),
        "chosen": ("assistant", "0123"),
        "rejected": ("assistant", "xyz"),
    }
    return [{name: turn(*side) for name, side in sides.items()} for _ in range(count)]


def dpo_settings(training, held_out):
    """Overrides for a run on those, which it writes into the working folder."""
    for name, rows in {"pairs.jsonl": training, "held.jsonl": held_out}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("template.jinja").write_text(TEMPLATE)
    data = "train: pairs.jsonl, val: held.jsonl, chat_template: template.jinja, seq_len: 64"
    return "objective.name=dpo", f"data={{{data}}}"
