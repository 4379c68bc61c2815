"""Made-up text with enough pattern to learn."""

import json
import random

SUBJECTS = ["The heron", "A miller", "Our café", "Every tide", "That lamp", "No engine"]
VERBS = ["follows", "mends", "outlasts", "forgets", "counts"]
OBJECTS = ["the river", "seven bells", "a quiet road", "its shadow", "the map of 東京"]


def documents(count, seed=0):
    rng = random.Random(seed)

    def sentence():
        return f"{rng.choice(SUBJECTS)} {rng.choice(VERBS)} {rng.choice(OBJECTS)}."

    return [
        f"{seed}-{number}: " + " ".join(sentence() for _ in range(rng.randint(1, 5)))
        for number in range(count)
    ]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_corpus(path, count=200, seed=0):
    return write_jsonl(path, documents(count, seed))
