"""Checks decoding by CUDA graphs against eager decoding, and times both beside transformers.

    python benchmarks/sampling_gpu.py [--layers N] [--tokens N]

The model has Granite 3.1 1B-A400M's shape and random weights in bf16, so nothing is downloaded.
It exits with 1 unless graphs were replayed and gave the eager tokens.
"""

import argparse
import logging
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
sys.path[:0] = str(ROOT), str(ROOT / "kernels")

import torch  # noqa: E402
import transformers  # noqa: E402

import moe_train  # noqa: E402
from moe_train.data.tokenizer import named_tokenizer  # noqa: E402
from moe_train.models.generation import Sampling  # noqa: E402
from moe_train.sampling import replay  # noqa: E402
from moe_train.sampling.recordings import CudaGraph  # noqa: E402
from moe_train.sampling.records import Prompt  # noqa: E402
from moe_train.sampling.sampler import sample  # noqa: E402

GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 0.125,
    "tie_word_embeddings": False,  # or a random model would repeat one token
}
LAYERS = 24
SEQUENCES = 1, 32, 256
PROMPT_TOKENS = 32
NEW_TOKENS = 128
DRAWS = {"temperature": 0.8, "top_p": 0.95}


class Comparison(NamedTuple):
    sequences: int
    rates: dict[str, float]  # tokens a second, by the way of decoding
    fault: str | None


def timed(write, ids, count):
    """Return the tokens a second after the first, and the tokens."""
    write(ids, 12)
    seconds = []
    for tokens in (1, 1 + count):
        torch.cuda.synchronize()
        began = time.perf_counter()
        written = write(ids, tokens)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return len(ids) * count / (seconds[1] - seconds[0]), written


def load_models(folder, layers):
    """Return the same random model twice: ours, and transformers'."""
    config = transformers.GraniteMoeConfig(**GRANITE, num_hidden_layers=layers)
    with torch.device("cuda"):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    peer.save_pretrained(folder)
    named_tokenizer("bytes").save_pretrained(folder)
    return moe_train.load_model(folder, "cuda"), peer


def compare(model, peer, sequences, tokens):
    def ours(ids, count):
        prompts = [Prompt(row, own) for row, own in enumerate(ids.tolist())]
        completions = sample(model, prompts, Sampling(count, model.device, **DRAWS))
        return {completion.row: completion.ids for completion in completions}

    def theirs(ids, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        draws = {"do_sample": True, "top_k": 0, **DRAWS}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **draws)

    ids = torch.randint(model.config.vocab_size, (sequences, PROMPT_TOKENS), device="cuda")
    counted = {"autospec": True, "side_effect": CudaGraph.__call__}
    with patch.object(CudaGraph, "__call__", **counted) as calls:
        by_graphs, replayed = timed(ours, ids, tokens)
    with patch.object(replay, "EAGER_STEPS", math.inf):
        eagerly, expected = timed(ours, ids, tokens)
    by_peer, _ = timed(theirs, ids, tokens // 4)
    fault = None
    if not calls.called:
        fault = "no graph was replayed"
    elif others := sum(replayed[row] != written for row, written in expected.items()):
        fault = f"graphs gave other tokens in {others} sequence(s)"
    rates = {"graphs": by_graphs, "eager": eagerly, "transformers": by_peer}
    return Comparison(sequences, rates, fault)


def comparisons(layers=None, tokens=None):
    """Yield one for each number of sequences."""
    logging.basicConfig(level=logging.INFO)  # which says why a step runs eagerly
    with tempfile.TemporaryDirectory() as scratch:
        model, peer = load_models(scratch, layers or LAYERS)
        for sequences in SEQUENCES:
            yield compare(model, peer, sequences, tokens or NEW_TOKENS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, help=f"default: {LAYERS}")
    parser.add_argument("--tokens", type=int, help=f"default: {NEW_TOKENS}")
    options = parser.parse_args()
    print(f"{'sequences':>9}{'graphs':>14}{'eager':>14}{'transformers':>14}")
    has_failed = False
    for sequences, rates, fault in comparisons(options.layers, options.tokens):
        cells = "".join(f"{rate:>14.0f}" for rate in rates.values())
        print(f"{sequences:>9}{cells}  {fault or ''}", flush=True)
        has_failed |= bool(fault)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
