"""A real pretrained MoE, and real llama.cpp. What is missing fails a test, and never skips it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.real import MODEL
from tests.support.text import write_corpus


@pytest.fixture(scope="session")
def downloaded():
    """The model's folder in the hub's cache. Every other process of the tests stays offline."""
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({MODEL!r}))"
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    return subprocess.check_output([sys.executable, "-c", code], env=online, text=True).strip()


@pytest.fixture(scope="session")
def tuned(downloaded, tmp_path_factory, _private_cache):
    """A short LoRA run's folder. Its process ends, so that the tests get its memory back."""
    folder = tmp_path_factory.mktemp("tuned")
    settings = (
        f"model.pretrained={MODEL}",
        f"data={{train: {write_corpus(folder / 'corpus.jsonl')}, seq_len: 128}}",
        "train={lora: {rank: 8}, steps: 6, batch_size: 2}",
        "optim={lr: 0.0005, warmup_steps: 1}",
        "log={mlflow: false, report: false, sample_tokens: 0}",
        "dynamics.enabled=false",
        f"run.dir={folder / 'run'}",
    )
    subprocess.run([sys.executable, "-m", "moe_train", "train", *settings], check=True)
    yield folder / "run"
    shutil.rmtree(folder)  # gigabytes, which pytest would keep
