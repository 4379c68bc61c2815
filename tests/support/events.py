"""A small table of events, in which an action follows from the one two before it."""

import csv
import random
from datetime import datetime, timedelta

HEADER = ["user", "time", "action", "amount", "code"]
ACTIONS = ["view", "NA", "café", "=buy"]
SETTINGS = (
    "data={format: events, seq_len: 8, "
    "events: {sequence: user, order: time, inputs: [action, amount, code]}}"
)


def rows(users=12, seed=0):
    rng, made = random.Random(seed), []
    for user in range(users):
        actions = rng.choices(range(4), k=2)
        for number in range(rng.randint(1, 40)):
            actions.append((actions[-2] + 1) % 4)
            time = datetime(2024, 1, 1) + timedelta(days=number, minutes=user)
            amount = None if rng.random() < 0.1 else 1000 * actions[-1] + rng.randrange(100) / 4
            made.append(
                [f"u{user:02d}", time, ACTIONS[actions[-1]], amount, rng.choice(["007", "7", ""])]
            )
    return made


def write(path, table=None, header=HEADER, above=(), encoding="utf-8", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(
            [*above, header, *(rows() if table is None else table)]
        )
    return path


def overrides(quick, path, *more):
    return *(o for o in quick if not o.startswith("data.")), SETTINGS, f"data.train={path}", *more
