"""Time and peak memory of `moe-train train` on inputs that are small to write and vast to hold.

python benchmarks/oversized_inputs.py
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CASES = [
    "data.train=repeats.parquet",
    "data.train=objects.jsonl.gz",
    "list.yaml",
    "model.hidden_size=100000",
    "model.moe.experts=100000000",
    "model.layers=1000000",
    "data.seq_len=1000000000",
    "data.vocab_size=10000000000",
]


def write_files() -> None:
    repeats = pa.DictionaryArray.from_arrays([0] * 1024, ["a" * 2**20])
    pq.write_table(
        pa.table({"text": repeats}), "repeats.parquet", compression="zstd", store_schema=False
    )
    with gzip.open("objects.jsonl.gz", "wt") as file:
        file.writelines(['{"text": "a", "unused": [', *["{}," * 10**6] * 43, "{}]}\n"])
    Path("list.yaml").write_text(json.dumps({"data": {"train": ["a"] * 700_000}}))


def measure(case: str) -> str:
    command, start = [sys.executable, "-m", "moe_train", "train", case], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        message = process.stderr.read().strip()
        _, status, usage = os.wait4(process.pid, 0)
    cost = f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**10:.0f} MiB"
    return f"{case}: status {os.waitstatus_to_exitcode(status)}, {cost}\n  {message}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["MOE_TRAIN_CACHE"] = scratch
        write_files()
        for case in CASES:
            print(measure(case))
