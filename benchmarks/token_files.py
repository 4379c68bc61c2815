"""Times the first start and a later one on token files, small and large, with peak memory.

python benchmarks/token_files.py [GIGABYTES [TOKENIZER]]

Half of the tokens are one Megatron pair, and half are flat shards of 200 MB. A start runs from the
config to a step's batch, without the imports. The files are not in the page cache.
"""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from moe_train.data.tokenizer import boundary_ids, named_tokenizer

DOCUMENT_TOKENS, BLOCK_BYTES, SHARD_BLOCKS = 1000, 10**7, 20
START = """
import sys, time, moe_train
from pathlib import Path
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
started = time.perf_counter()
data = moe_train.load_config(None, *sys.argv[1:]).data
Sampler(prepare_corpus(data).train, data, Batching(1, 64, 1), 0).micro_batches(1, 0)
peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(f"{time.perf_counter() - started:.1f} s, {peak / 1024:.0f} MiB")
"""


def write_tokens(path: Path, blocks: int, end: int) -> None:
    ids = np.random.default_rng(list(path.name.encode())).integers(0, end, BLOCK_BYTES // 2, "u2")
    ids[DOCUMENT_TOKENS - 1 :: DOCUMENT_TOKENS] = end
    with path.open("wb") as file:
        for number in range(blocks):
            ids[::DOCUMENT_TOKENS] = number  # or copies of the held-out documents would be left out
            file.write(ids.data)


def write_index(path: Path, documents: int) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        file.write(np.full(documents, DOCUMENT_TOKENS, "<i4").data)
        file.write((np.arange(documents, dtype="<i8") * DOCUMENT_TOKENS * 2).data)
        file.write(np.arange(documents + 1, dtype="<i8").data)


def evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(gigabytes: float, tokenizer: str) -> None:
    half, end = (
        round(gigabytes * 1e9 / 2 / BLOCK_BYTES),
        boundary_ids(named_tokenizer(tokenizer))[1],
    )
    with tempfile.TemporaryDirectory() as name:
        if shutil.disk_usage(name).free < 1.2e9 * gigabytes:
            sys.exit(f"{name} has no room for {gigabytes} GB; set TMPDIR")
        (corpus := Path(name, "corpus")).mkdir()
        write_tokens(corpus / "megatron.bin", half, end)
        write_index(corpus / "megatron.idx", half * BLOCK_BYTES // 2 // DOCUMENT_TOKENS)
        for first in range(0, half, SHARD_BLOCKS):
            write_tokens(corpus / f"{first}.bin", min(SHARD_BLOCKS, half - first), end)
        settings = f"data={{train: {corpus}, token_dtype: uint16, tokenizer: {tokenizer}}}"
        for start in ("first", "later"):
            evict(Path(name))
            print(f"{gigabytes:g} GB, {start} start: ", end="", flush=True)
            environment = os.environ | {"MOE_TRAIN_CACHE": name}
            subprocess.run([sys.executable, "-c", START, settings], env=environment, check=True)


if __name__ == "__main__":
    for size in (0.02, float(sys.argv[1]) if sys.argv[1:] else 20):
        measure(size, sys.argv[2] if sys.argv[2:] else "openai-community/gpt2")
