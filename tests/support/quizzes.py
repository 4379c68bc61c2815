"""Chats that a tiny model learns to answer in a few steps, and rewards for them."""

import json
import os
from pathlib import Path

from tests.support.families import saved
from tests.support.pairs import TEMPLATE

FAILING_STEP = "TEST_REWARD_FAILS_AT"


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def chats(count=60):
    """Three in four have the answer that the model will give to all."""
    return [
        {"prompt": f"{n}?", "completion": "ok" if n % 4 else "no", "line": n + 1}
        for n in range(count)
    ]


def quiz_settings(folder, tuning, rows=None):
    """Overrides for a run that holds out a quarter of the rows, which it writes into the folder."""
    Path(folder, "template.jinja").write_text(TEMPLATE)
    return (
        *tuning,
        f"model.pretrained={saved('olmoe')}",
        f"data.train={write_rows(Path(folder, 'chats.jsonl'), rows or chats())}",
        f"data={{chat_template: {folder}/template.jinja, val_fraction: 0.25}}",
        "optim.lr=0.03",
        "train.steps=12",
        "checkpoint.every=6",
        "eval.every=4",
    )


def scored_by(reward):
    name = reward if isinstance(reward, str) else f"{__name__}:{reward.__name__}"
    return f"eval={{reward: {name}, reward_max_new_tokens: 6}}"


def flaky(completions, answer, line, trainer_state, **columns):
    """`exact`, except that at the step in the environment it fails on each odd line."""
    is_failing = os.environ.get(FAILING_STEP) == str(trainer_state.global_step)
    rows = zip(completions, answer, line, strict=True)
    return [(text.strip() == right) / (not (is_failing and n % 2)) for text, right, n in rows]


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def answers_of(run):
    """A run's saved answers, by step."""
    return {int(path.stem[5:]): read_rows(path) for path in sorted(Path(run).glob("answers/*"))}
