"""Prunes, heals and tunes a real MoE, each job in a process of its own. It downloads 2.7 GB.

    python benchmarks/reshaping.py prune PROSE.txt    # each method, then a distillation
    python benchmarks/reshaping.py select PROSE.txt   # selected experts beside LoRA
    python benchmarks/reshaping.py dpo                # what it learns; beside_trl.py has its speed

The end of the prose is held out. The other text is Python's own source.
"""

import argparse
import inspect
import json
import logging
import multiprocessing
import pathlib
import random
import resource
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from itertools import pairwise
from pathlib import Path

import moe_train

MODEL, HELD_OUT, LENGTH = "ibm-granite/granite-3.1-1b-a400m-instruct", 9000, 256
JOB = (
    f"model.pretrained={MODEL}",
    f"data.seq_len={LENGTH}",
    "train={batch_size: 2, steps: 20}",
    "optim={warmup_steps: 2, weight_decay: 0.1}",
    "log={every: 1, mlflow: false, report: false, sample_tokens: 0, diag_steps: 0}",
    "dynamics.enabled=false",
)
TEXTS = "data={train: sample.txt, val: {prose: prose.txt, code: code.txt}}"


def write_texts(prose):
    Path("sample.txt").write_text(prose[:-HELD_OUT])
    Path("prose.txt").write_text(prose[-HELD_OUT:])
    sources = (inspect.getsource(module) for module in (argparse, logging, pathlib))
    Path("code.txt").write_text("\n".join(own[20_000:][: HELD_OUT // 3] for own in sources))


def with_peak(job, *arguments):
    with redirect_stdout(sys.stderr):
        return job(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def apart(job, *arguments):
    """Its result, and its peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak, job, *arguments).result()


def trained(*overrides):
    """The first and last validation, the median seconds a step, and tokens a step."""
    run = moe_train.train(None, *JOB, *overrides)
    lines = list(map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines()))
    steps = [line for line in lines if "train/tokens" in line]
    sizes = [b["train/tokens"] - a["train/tokens"] for a, b in pairwise(steps)]
    seconds = [n / line["train/tokens_per_sec"] for n, line in zip(sizes, steps[1:], strict=True)]
    shutil.rmtree(run.dir)
    first, *_, last = (line for line in lines if "val/loss" in line)
    return first, last, statistics.median(seconds), statistics.median(sizes)


def pruned_by_each_method():
    """As `moe-train prune`, but with one survey for all. It leaves the default's model."""
    from moe_train.analysis.survey import survey
    from moe_train.data.modality import FileOptions
    from moe_train.data.sampler import evenly_spaced
    from moe_train.inference.data import open_sample_text, sample_batches
    from moe_train.inference.runner import Runner
    from moe_train.inference.settings import settings_for
    from moe_train.loading.materialization import collect_dropped, materialize
    from moe_train.loading.opening import open_source
    from moe_train.tools.prune.pruning import losses
    from moe_train.tools.prune.ranking import METHODS, best, merits
    from moe_train.tools.prune.smaller import SmallerModel

    def show(name, model):
        found = "".join(f"{loss:>9.3f}" for loss in losses(Runner(model), held_out).values())
        print(f"{name:<18}{found}", file=sys.__stdout__, flush=True)

    source = open_source(MODEL)
    paths = ["sample.txt", "prose.txt", "code.txt"]
    _, stores = open_sample_text(
        source, source.tokenizer(), settings_for(source), paths, FileOptions(), LENGTH
    )
    held_out = {
        name: sample_batches(evenly_spaced([store], LENGTH, 64), LENGTH)
        for name, store in stores.items()
    }
    whole = materialize(source)
    layers = survey(whole, held_out.pop("sample")).layers
    show("all experts", whole)
    del whole
    for keep in (0.75, 0.5):
        smaller = SmallerModel(source, keep)
        for method in METHODS:
            collect_dropped()
            (folder := Path(f"{method}-{keep}")).mkdir()
            kept = {
                n: best(merits(own, method, 0, n), smaller.count, 1) for n, own in layers.items()
            }
            smaller.write(folder, kept)
            show(f"{keep:.0%}, {method}", materialize(open_source(folder)))
            if (keep, method) == (0.75, METHODS[0]):
                folder.rename("pruned")
            else:
                shutil.rmtree(folder)


def in_stock_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)("The capital of France is", return_tensors="pt")
    written = model.generate(**ids, max_new_tokens=4, do_sample=False)[0]
    return model.num_parameters(), AutoTokenizer.from_pretrained(folder).decode(written)


def prune(prose):
    write_texts(prose)
    print(f"{'held-out loss':<18}{'prose':>9}{'code':>9}", flush=True)
    apart(pruned_by_each_method)
    print(
        "in stock transformers: {:,} parameters, {!r}".format(
            *apart(in_stock_transformers, "pruned")[0]
        )
    )
    own = "model.pretrained=pruned", f"objective={{name: distill, teacher: {MODEL}}}"
    data = "data={train: sample.txt, val: prose.txt}"
    (first, last, seconds, _), peak = apart(
        trained, *own, data, "train.lora.rank=8", "optim.lr=5e-4"
    )
    for name in ("val/lm_loss", "val/kl"):
        print(f"distilled, {name}: {first[name]:.3f} -> {last[name]:.3f}")
    print(f"{seconds:.1f} s a step, {peak:.1f} GB")


def select(prose):
    write_texts(prose)
    for method in ("train.select_experts=0.2", "train.lora.rank=8"):
        (first, last, seconds, _), peak = apart(trained, TEXTS, method)
        names = "val/prose/loss", "val/code/loss"
        changes = (f"{name} {first[name]:.3f} -> {last[name]:.3f}" for name in names)
        print(f"{method}: {', '.join(changes)}, {seconds:.1f} s a step, {peak:.1f} GB", flush=True)


def sums(count, seed):
    """Made-up pairs: the right answer to a sum, and a wrong one. All have the same length."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        a, b = rng.randint(20, 44), rng.randint(20, 44)
        wrong = a + b + rng.choice([-10, -2, -1, 1, 2, 10])
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {a} + {b}?"},
        ]
        answers = ([{"role": "assistant", "content": f"It is {n}."}] for n in (a + b, wrong))
        rows.append(dict(zip(("prompt", "chosen", "rejected"), (prompt, *answers), strict=True)))
    return rows


def dpo():
    held_out = sums(40, seed=1)
    rows = [row for row in sums(300, 0) if row["prompt"] not in [x["prompt"] for x in held_out]]
    for name, own in {"pairs.jsonl": rows, "held.jsonl": held_out}.items():
        Path(name).write_text("\n".join(map(json.dumps, own)))
    own = "objective.name=dpo", "data={train: pairs.jsonl, val: held.jsonl}", "train.lora.rank=8"
    (_, last, _, _), _ = apart(trained, *own, "train.steps=15", "optim.lr=2e-4")
    print({name: round(value, 3) for name, value in last.items() if "reward" in name}, flush=True)


if __name__ == "__main__":
    part, *files = sys.argv[1:]
    texts = [Path(file).read_text() for file in files]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        {"prune": prune, "select": select, "dpo": dpo}[part](*texts)
