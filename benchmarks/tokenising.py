"""Compares the rate of preparing a corpus with that of its tokenizer alone, on the same cores.

python benchmarks/tokenising.py [MEGABYTES [TOKENIZER]]

Preparing is all from a JSON Lines file to open stores. The tokenizer alone gets the same texts from
memory, 1,000 at a time, through its fastest call. They take turns, in case the machine is shared.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from corpus_scale import write_corpus

import moe_train
from moe_train.data.corpus import prepare_corpus
from moe_train.data.tokenizer import read_tokenizer

ROUNDS, BATCH = 3, 1000


def timed(work: Callable[[], object]) -> np.ndarray:
    """Seconds on the clock, and of the CPU."""
    started = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - started


def main(megabytes: str = "100", name: str = "openai-community/gpt2") -> None:
    tokenizer, size = read_tokenizer(name), int(megabytes)
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(path := Path(folder, "documents.jsonl"), size * 10**6)
        texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
        data = moe_train.load_config({"data": {"train": str(path)}}).data

        def alone() -> None:
            for first in range(0, len(texts), BATCH):
                batch = texts[first : first + BATCH]
                for encoding in tokenizer.backend_tokenizer.encode_batch_fast(batch):
                    len(encoding.ids)

        for number in range(ROUNDS):
            os.environ["MOE_TRAIN_CACHE"] = f"{folder}/{number}"
            theirs, ours = timed(alone), timed(lambda: prepare_corpus(data, tokenizer))
            print(
                f"alone {size / theirs[0]:.2f} MB/s, preparing {size / ours[0]:.2f} MB/s: "
                f"{theirs[0] / ours[0]:.0%} by the clock, {theirs[1] / ours[1]:.0%} by CPU time",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
