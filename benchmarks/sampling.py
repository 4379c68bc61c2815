"""Tokens a second when decoding Granite on a CPU, beside transformers and llama.cpp.

    python benchmarks/sampling.py [PART ...] [--llama-bench PROGRAM --gguf FILE ...]

The parts, all by default:

    bandwidth     how fast this machine reads memory, and so how fast one sequence can decode
    ours          `moe_train.generate` on what `load_model` gave, for 1 and for 32 sequences
    transformers  the same, in the dtype and with the experts that a short trial finds fastest
    llama         `llama-batched-bench`, built for this processor, on the fastest of the files
    adapter       ours, with unmerged rank-8 adapters on attention and on the experts
    nf4           ours, with such adapters on 4-bit weights
    long          ours, after a prompt of 1,000 tokens
    mixed         ours, when 48 prompts and their completions all differ in length

Each part has a process of its own. Prompts have 32 tokens, and sampling is at temperature 0.8 with
a top-p of 0.95. Prefill is the time to the first token, and decoding is all that comes after it.
Ours so includes recording the step. llama.cpp's program draws no tokens.
"""

import argparse
import json
import math
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import moe_train
from moe_train.models.generation import Sampling
from moe_train.models.hooks import notice
from moe_train.sampling.records import Prompt
from moe_train.sampling.sampler import sample

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS = 32
LONG_PROMPT_TOKENS = 1000
NEW_TOKENS = {1: 128, 32: 48}  # by the number of sequences
PEER_NEW_TOKENS = {1: 32, 32: 12}  # transformers' steps all take as long, and fewer save time
DRAWS = {"temperature": 0.8, "top_p": 0.95}
TEXT = "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))


class Result(NamedTuple):
    name: str
    sequences: int
    prefill: float  # tokens a second
    decoding: float
    peak: float  # bytes, of the process until then


def prompt_ids(tokenizer, lengths):
    """Return passages of those lengths from all over the text, so that their routes differ."""
    ids = tokenizer(TEXT, verbose=False).input_ids
    starts = random.Random(0).sample(range(len(ids) - max(lengths)), len(lengths))
    return [ids[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def peak_bytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds_of(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def bandwidth(options):
    """Return the bytes a second of the fastest way to read a matrix far larger than the caches."""
    matrix = torch.ones(2**18, 1024)
    readers = matrix.sum, matrix.max, partial(torch.mv, matrix, torch.ones(1024))
    return matrix.nbytes / min(seconds_of(read) for read in readers * 5)


def bytes_for_a_token():
    """Return the size in bf16 of the weights that one token is multiplied by."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    chosen = config.num_experts_per_tok / config.num_local_experts
    return sum(2 * x.numel() * (chosen if x.ndim == 3 else 1) for x in model.parameters())


def time_ours(name, model, tokenizer, sequences, prompt_tokens=PROMPT_TOKENS):
    ids = prompt_ids(tokenizer, [prompt_tokens] * sequences)
    prompts = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    moe_train.generate(model, "Hello", max_new_tokens=2)  # the kernels are checked on first use
    count = NEW_TOKENS[sequences]
    lengths = {"min_new_tokens": 1 + count, "max_new_tokens": 1 + count}
    passes = []  # when each ended
    with model.model.register_forward_hook(notice(lambda: passes.append(time.perf_counter()))):
        began = time.perf_counter()
        moe_train.generate(model, prompts, **lengths, **DRAWS)
        ended = time.perf_counter()
    prefilled = passes[-1 - count]
    prefill = sum(map(len, tokenizer(prompts).input_ids)) / (prefilled - began)
    return Result(name, sequences, prefill, sequences * count / (ended - prefilled), peak_bytes())


def ours(options, name="ours", source=MODEL):
    model = moe_train.load_model(source, merge=False)
    tokenizer = moe_train.load_tokenizer(source)
    return [time_ours(name, model, tokenizer, sequences) for sequences in NEW_TOKENS]


def adapted(options, name, *settings):
    """Time a run whose adapters have been trained for one step, by another process."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "text.jsonl")
        passages = (TEXT[start : start + 200] for start in range(0, 2000, 200))
        data.write_text("\n".join(json.dumps({"text": text}) for text in passages))
        run = Path(folder, "run")
        job = (
            f"model.pretrained={MODEL}",
            f"data={{train: {data}, seq_len: 32, val_fraction: 0.1}}",
            "train={steps: 1, batch_size: 1, lora: {rank: 8}}",
            "log={mlflow: false, report: false, sample_tokens: 0}",
            "dynamics.enabled=false",
            f"run.dir={run}",
        )
        command = sys.executable, "-m", "moe_train", "train", *job, *settings
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return ours(options, name, run)


def long(options):
    model = moe_train.load_model(MODEL)
    tokenizer = moe_train.load_tokenizer(MODEL)
    return [time_ours("ours, long prompt", model, tokenizer, 1, LONG_PROMPT_TOKENS)]


def mixed(options):
    """Return the rates over the whole job, in which prefill and decoding take turns."""
    model = moe_train.load_model(MODEL)
    generator = random.Random(0)
    ids = prompt_ids(moe_train.load_tokenizer(MODEL), [generator.randint(4, 44) for _ in range(48)])
    prompts = [Prompt(row, x, max_new_tokens=generator.randint(4, 76)) for row, x in enumerate(ids)]
    sampling = Sampling(2, model.device, **DRAWS)
    list(sample(model, [Prompt(0, ids[0])], sampling))
    seconds = seconds_of(lambda: list(sample(model, prompts, sampling, slots=32)))
    written = sum(prompt.max_new_tokens for prompt in prompts)
    return [Result("ours, mixed lengths, whole job", 32, math.nan, written / seconds, peak_bytes())]


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` begins, and when it has each token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def time_transformers(model, ids, count):
    """Return the tokens a second of prefill and of decoding."""
    clock = Clock()
    lengths = {"min_new_tokens": 1 + count, "max_new_tokens": 1 + count}
    draws = {"do_sample": True, "top_k": 0, **DRAWS}
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **lengths, **draws)
    began, first, *_, last = clock.times
    return ids.numel() / (first - began), len(ids) * count / (last - first)


def transformers_in(dtype, sequences, experts=None):
    """Time those experts in full or, without any, each kind on a few steps after one token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    ids = torch.tensor(prompt_ids(tokenizer, [PROMPT_TOKENS] * max(PEER_NEW_TOKENS)))
    time_transformers(model, ids[:, :1], 1)  # which reads the weights from their files
    results = {}
    for size in sequences:
        # `batched_mm` copies an expert's weights for each token, which suits only a few tokens.
        kinds = ["eager", "grouped_mm", *(["batched_mm"] if size == 1 else [])]
        for kind in [experts[size]] if experts else kinds:
            model.set_experts_implementation(kind)
            length = PROMPT_TOKENS if experts else 1
            count = PEER_NEW_TOKENS[size] if experts else PEER_NEW_TOKENS[size] // 6
            rates = time_transformers(model, ids[:size, :length], count)
            name = f"transformers, {dtype}, {kind}"
            results[dtype, kind, size] = Result(name, size, *rates, peak_bytes())
    return results


def best_of_transformers(options):
    trials = {}
    for dtype in ("bfloat16", "float32"):
        trials |= apart(transformers_in, dtype, list(PEER_NEW_TOKENS))
    for trial in trials.values():
        print(f"tried {trial.name} on {trial.sequences}: {trial.decoding:.1f}", file=sys.stderr)
    winners = {}
    for size in PEER_NEW_TOKENS:
        settings = [key for key in trials if key[2] == size]
        dtype, kind, _ = max(settings, key=lambda key: trials[key].decoding)
        winners.setdefault(dtype, {})[size] = kind
    timed = (apart(transformers_in, dtype, list(kinds), kinds) for dtype, kinds in winners.items())
    return [result for results in timed for result in results.values()]


def time_llama(options, gguf, attention, sequences, prompt_tokens, count):
    sizes = f"-npp {prompt_tokens} -ntg {count} -npl {sequences} -c 4096 -fa {attention}"
    settings = f"{sizes} -t {torch.get_num_threads()} --output-format jsonl"
    command = options.llama_bench, "-m", gguf, *settings.split()
    printed = subprocess.run(command, check=True, capture_output=True, text=True)
    lines = (printed.stdout + printed.stderr).splitlines()
    [row] = (json.loads(line) for line in lines if line.startswith('{"'))
    name = f"llama.cpp, {gguf.stem}, flash attention {attention}"
    peak = peak_bytes(resource.RUSAGE_CHILDREN)
    return Result(name, sequences, row["speed_pp"], row["speed_tg"], peak)


def llama(options):
    if not (options.llama_bench and options.gguf):
        print("llama.cpp is left out: it needs --llama-bench and --gguf", file=sys.stderr)
        return []
    results = []
    for sequences, count in NEW_TOKENS.items():
        trial = partial(time_llama, sequences=sequences, prompt_tokens=1, count=count // 12)
        rates = {x: trial(options, *x).decoding for x in product(options.gguf, ("on", "off"))}
        best = max(rates, key=rates.get)
        results.append(time_llama(options, *best, sequences, PROMPT_TOKENS, count))
    return results


PARTS = {
    "bandwidth": bandwidth,
    "ours": ours,
    "transformers": best_of_transformers,
    "llama": llama,
    "adapter": partial(adapted, name="ours, adapters"),
    "nf4": lambda options: adapted(options, "ours, adapters on nf4", "model.quantize=nf4"),
    "long": long,
    "mixed": mixed,
}


def run_part(name, options):
    return PARTS[name](options)


def apart(function, *arguments):
    """Return the result of a call in a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def compare(rates, read_per_second):
    for (part, sequences), rate in rates.items():
        own = rates.get(("ours", sequences))
        if own and part in ("transformers", "llama"):
            print(f"{sequences} at once: ours is {own / rate:.2f}x {part}")
        elif own and part == "adapter":
            print(f"{sequences} at once: adapters keep {rate / own:.0%}")
    if read_per_second:
        size = bytes_for_a_token()
        print(f"memory gives {read_per_second / 1e9:.1f} GB/s; a token reads {size / 1e9:.2f} GB")
        for part in ("ours", "llama"):
            if rate := rates.get((part, 1)):
                print(f"1 at once: {part} uses {rate * size / read_per_second:.0%} of that")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--llama-bench", type=Path, help="the program llama-batched-bench")
    parser.add_argument("--gguf", type=Path, nargs="+", help="the model, in 16-bit GGUF files")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    transformers.logging.disable_progress_bar()
    print(f"{'':<48}{'sequences':>10}{'prefill':>9}{'decoding':>10}{'peak GB':>9}", flush=True)
    rates = {}
    read_per_second = None
    for part in options.parts or PARTS:
        results = apart(run_part, part, options)
        if part == "bandwidth":
            read_per_second = results
            continue
        for name, sequences, prefill, decoding, peak in results:
            row = f"{name:<48}{sequences:>10}{prefill:>9.0f}{decoding:>10.1f}{peak / 1e9:>9.2f}"
            print(row.replace(" nan", "    "), flush=True)
            rates[part, sequences] = decoding
    compare(rates, read_per_second)


if __name__ == "__main__":
    main()
