"""The real model of `make test-real`, and llama.cpp's programs."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _llama_cpp(program, gguf, text, *options):
    if not shutil.which(program):
        pytest.fail(f"{program} is not on the PATH; conda-forge's llama.cpp has it")
    Path("prompt.txt").write_text(text, encoding="utf-8")
    command = [program, "-m", gguf, "-f", "prompt.txt", "--no-escape", *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done


def llama_cpp_tokens(gguf, text):
    return json.loads(_llama_cpp("llama-tokenize", gguf, text, "--ids").stdout)


def llama_cpp_perplexity(gguf, text, length, chunks):
    options = "-c", str(length), "-b", str(length), "--chunks", str(chunks), "-t", "2"
    done = _llama_cpp("llama-perplexity", gguf, text, *options)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


@torch.no_grad()
def perplexity(model, ids, length, chunks, start=None):
    """As llama-perplexity defines it: over each chunk's second half, with `start` put first."""
    rows = torch.tensor(ids[: length * chunks]).view(chunks, length)
    if start is not None:
        rows[:, 0] = start
    half, losses = length // 2, []
    for row in rows:
        logits = model(input_ids=row[None]).logits[0, half:-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, row[half + 1 :]))
    return math.exp(torch.stack(losses).mean())
