"""Times the preparing of large corpora, as documents, one line and events, with peak memory.

python benchmarks/corpus_scale.py [documents.jsonl | one-line.txt | events.csv ...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moe_train.data.readers.builtin import library_code

FORMS = "documents.jsonl", "one-line.txt", "events.csv"
MEGABYTES = 100, 1000
PREPARE = """
import resource, sys, moe_train
from moe_train.data.corpus import prepare_corpus
prepare_corpus(moe_train.load_config(None, *sys.argv[1:]).data)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
EVENTS = "data.format=events", "data.events={sequence: user, order: time, inputs: [page, amount]}"


def write_events(path: Path, size: int) -> None:
    """Unsorted clicks of 100,000 users, of whom some click twice at one moment."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        written = file.write("user,time,page,amount\n")
        while written < size:
            user, page = rng.randrange(100_000), int(rng.paretovariate(0.5))
            written += file.write(
                f"user-{user:06d},{rng.randrange(10**6)},/pages/{page:020d},"
                f"{rng.randrange(10**4) / 100}\n"
            )


def write_corpus(path: Path, size: int) -> None:
    """Random passages of the builtin code, of 2,000 characters and without line breaks."""
    text, rng = " ".join(" ".join(library_code()).split()), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(size // 2000):
            passage = text[(start := rng.randrange(len(text) - 2000)) : start + 2000]
            file.write(json.dumps({"text": passage}) + "\n" if path.suffix == ".jsonl" else passage)


if __name__ == "__main__":
    for name in sys.argv[1:] or FORMS:
        for megabytes in MEGABYTES:
            with tempfile.TemporaryDirectory() as folder:
                path, is_table = Path(folder, name), name == "events.csv"
                (write_events if is_table else write_corpus)(path, megabytes * 10**6)
                started = time.perf_counter()
                peak = subprocess.check_output(
                    [sys.executable, "-c", PREPARE, f"data.train={path}", *EVENTS * is_table],
                    env=os.environ | {"MOE_TRAIN_CACHE": folder},
                )
                print(
                    f"{name}, {megabytes} MB: {time.perf_counter() - started:.0f} s, peak "
                    f"{int(peak) / 1024:.0f} MiB",
                    flush=True,
                )
