"""Times the preparing of large corpora, as many documents and as one line, with its peak memory.

python benchmarks/corpus_scale.py [MEGABYTES ...]      # default: 100 1000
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

PREPARE = """
import resource, sys, moe_train
from moe_train.data.corpus import prepare_corpus
prepare_corpus(moe_train.load_config(None, f"data.train={sys.argv[1]}").data)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def write_corpus(path: Path, size: int) -> None:
    """Random passages of the builtin code, of 2,000 characters and without line breaks."""
    text, rng = " ".join(" ".join(library_code()).split()), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(size // 2000):
            passage = text[(start := rng.randrange(len(text) - 2000)) : start + 2000]
            file.write(json.dumps({"text": passage}) + "\n" if path.suffix == ".jsonl" else passage)


if __name__ == "__main__":
    for name in ("documents.jsonl", "one-line.txt"):
        for megabytes in map(int, sys.argv[1:] or (100, 1000)):
            with tempfile.TemporaryDirectory() as folder:
                write_corpus(path := Path(folder, name), megabytes * 10**6)
                started = time.perf_counter()
                peak = subprocess.check_output(
                    [sys.executable, "-c", PREPARE, path],
                    env=os.environ | {"MOE_TRAIN_CACHE": folder},
                )
                print(
                    f"{name}, {megabytes} MB: {time.perf_counter() - started:.0f} s, peak "
                    f"{int(peak) / 1024:.0f} MiB",
                    flush=True,
                )
