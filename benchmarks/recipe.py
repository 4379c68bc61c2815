"""The evidence for the `fast` preset. Runs go side by side, on one core each.

    python benchmarks/recipe.py race [key=value ...]     # against `tiny`, over three seeds
    python benchmarks/recipe.py collapse                 # the routers' first steps
    python benchmarks/recipe.py equal [key=value ...]    # against dense and `hash`, in equal time
    python benchmarks/recipe.py rates [key=value ...]    # the learning rate that `size` derives
    python benchmarks/recipe.py ideas [key=value ...]    # Hyperball, a bigram table and a hybrid

A finished run's log stays in runs/recipe, so the same command goes on where it was stopped.
"""

import hashlib
import json
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from importlib.util import find_spec
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean, stdev

from recipe_ideas import bigram_table

import moe_train

FOLDER, SEEDS, SECONDS, BITS = Path("runs/recipe"), range(3), 600, "val/bits_per_byte"
QUIET = (
    "log={mlflow: false, report: false, sample_tokens: 0, diag_steps: 0}",
    "dynamics.enabled=false",
    "checkpoint.every=0",
    "eval.every=0",
)
RIVALS = {"fast": (), "hash": ("model.moe.router=hash",), "dense": ("model.moe.experts=0",)}
# Ten minutes take more tokens than the builtin corpus has. PyTorch's sources are 46 MB.
TORCH = Path(find_spec("torch").origin).parent
TORCH_SOURCES = f"data.train={TORCH}/**/*.py", "data.val_max_bytes=400000"
BIGRAMS, BIGRAM_ROWS = "with a bigram table", 16_381
SIZES = {2: 3.3e12, 3: 1e13, 4: 2.5e13}


def trained(job):
    """Its logged lines."""
    folder = FOLDER / hashlib.sha256(repr(job).encode()).hexdigest()[:12]
    if not (log := folder.with_suffix(".jsonl")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        preset, *overrides = (word for word in job if word != BIGRAMS)
        table = bigram_table(BIGRAM_ROWS) if BIGRAMS in job else nullcontext()
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), table:
            moe_train.train(preset, *QUIET, *overrides, f"run.dir={folder}")
        (folder / "metrics.jsonl").rename(log)
        shutil.rmtree(folder)
    return list(map(json.loads, log.read_text().splitlines()))


def train_all(jobs):
    os.environ["OMP_NUM_THREADS"] = "1"
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, max_tasks_per_child=1) as pool:
        return dict(zip(jobs, pool.map(trained, jobs.values()), strict=True))


def series(lines, name):
    return {line["step"]: line[name] for line in lines if name in line}


def last(lines, name):
    return [*series(lines, name).values()][-1]


def clock(lines):
    """The seconds spent in training steps, up to each logged one."""
    tokens, rates = series(lines, "train/tokens"), series(lines, "train/tokens_per_sec")
    sizes = (after - before for before, after in pairwise([0, *tokens.values()]))
    spans = (size / rates[step] for step, size in zip(tokens, sizes, strict=True))
    return dict(zip(tokens, accumulate(spans), strict=True))


def seconds(lines):
    return max(clock(lines).values())


def spread(values, digits):
    values = list(values)
    return f"{mean(values):.{digits}f} ± {stdev(values):.{digits}f}"


def race(*own):
    flops = 0.9 * moe_train.load_config("fast").size.flops
    shorter = "fast", f"size.flops={flops:.3g}", "data.train=builtin"
    compare({"tiny": ("tiny",), "fast": ("fast",), "fast, a tenth shorter": shorter}, own)


def compare(cases, own):
    """Print each case's loss and time over the seeds, and its time over the first case's."""
    found = train_all({(n, s): (*cases[n], *own, f"run.seed={s}") for s in SEEDS for n in cases})
    first = next(iter(cases))
    for name in cases:
        runs = [found[name, seed] for seed in SEEDS]
        bits, times = spread((last(r, BITS) for r in runs), 3), spread(map(seconds, runs), 0)
        ratios = (seconds(found[name, seed]) / seconds(found[first, seed]) for seed in SEEDS)
        print(f"{name}: {bits} bits per byte in {times} s, {spread(ratios, 2)} of {first}'s time")


class CommonShare(moe_train.Callback):
    """Logs how much of the routers' inputs is one vector that all tokens of a batch share."""

    def on_start(self, run):
        self.shares = []
        with run.model() as model:
            for module in model.modules():
                if isinstance(module, moe_train.Router):
                    module.register_forward_pre_hook(self.measure)

    def measure(self, _, arguments):
        hidden = arguments[0].detach()
        self.shares.append((hidden.mean(0).square().sum() / hidden.square().sum(1).mean()).item())

    def on_step(self, run, result):
        run.log({"common": max(self.shares)})
        self.shares.clear()


def collapse():
    start = "tiny", "train.steps=60", "log.every=1", "optim.schedule=constant"
    start += ("train.callbacks=recipe:CommonShare",)
    quantile = "balance={bias_rule: quantile, load: 0, z: 0}", "model.moe.router=sigmoid"
    large = "model.init_scale.embedding=25", "optim.lr_scale.embedding=20"
    cases = {
        "tiny": (),
        "quantile balancing": quantile,
        "a large embedding": large,
        "both": (*quantile, *large),
        "both, with Muon": (*quantile, *large, "optim.name=muon"),
        "hash": ("model.moe.router=hash",),
    }
    for name, lines in train_all({name: (*start, *own) for name, own in cases.items()}).items():
        common, load = (max(series(lines, key).values()) for key in ("common", "moe/max_load"))
        print(f"{name}: at most {common:.0%} in common, and a load of {load:.1f}")


def best_rates(bases):
    """For each job, the bits per byte by factor on its rate, until the best has two neighbours."""
    found = {name: {} for name in bases}
    wanted = [(name, factor) for factor in (1, 0.5, 2) for name in bases]
    while wanted:
        for (name, factor), lines in train_all(
            {k: at_rate(bases[k[0]], k[1]) for k in wanted}
        ).items():
            found[name][factor] = last(lines, BITS)
        around = ((n, min(own, key=own.get) * by) for n, own in found.items() for by in (0.5, 2))
        wanted = [(name, factor) for name, factor in around if factor not in found[name]]
    for name, own in found.items():
        rate = moe_train.load_config(*bases[name]).optim.lr
        print(name, ", ".join(f"{rate * f:.2g}: {own[f]:.4f}" for f in sorted(own)), flush=True)
    return {name: min(own, key=own.get) for name, own in found.items()}


def at_rate(job, factor):
    return *job, f"optim.lr={moe_train.load_config(*job).optim.lr * factor:.4g}"


def equal(*own):
    base = "fast", "size={depth: 2, flops: 3e13}", *TORCH_SOURCES, *own
    trials = train_all({name: (*base, *its, "train.steps=100") for name, its in RIVALS.items()})
    bases = {}
    for name, lines in trials.items():
        steps = round(SECONDS * 80 / (clock(lines)[100] - clock(lines)[20]), -1)
        bases[name] = (
            *base,
            *RIVALS[name],
            f"train.steps={steps:.0f}",
            f"eval.every={steps // 10:.0f}",
        )
    tuned = {name: at_rate(bases[name], factor) for name, factor in best_rates(bases).items()}
    seeded = {0: ()} | {seed: (f"run.seed={seed}",) for seed in SEEDS[1:]}
    found = train_all({(n, s): (*tuned[n], *seeded[s]) for s in SEEDS for n in RIVALS})
    for name in RIVALS:
        runs = [found[name, seed] for seed in SEEDS]
        bits = spread((last(r, BITS) for r in runs), 4)
        times = ", ".join(f"{seconds(run):.0f}" for run in runs)
        print(
            f"{name}: {bits} bits per byte in {times} s, {last(runs[0], 'train/tokens'):,} tokens"
        )
        curves = zip(*(series(run, BITS).values() for run in runs), strict=True)
        print("  at each tenth:", *(f"{mean(values):.3f}" for values in curves))
        gaps = (last(found[name, seed], BITS) - last(found["fast", seed], BITS) for seed in SEEDS)
        print(f"  above fast, seed by seed: {spread(gaps, 4)}")


def rates(*own):
    sizes = {f"depth {d}": f"size={{depth: {d}, flops: {flops}}}" for d, flops in SIZES.items()}
    bases = {name: ("fast", size, *TORCH_SOURCES, *own) for name, size in sizes.items()}
    print("best / derived:", best_rates(bases))


def ideas(*own):
    """Each takes the FLOPs that `fast` does, so a slower one has had more time."""
    cases = {
        "fast": (),
        "Hyperball": ("optim.name=recipe_ideas:Hyperball", "optim.args.speed=4"),
        "a bigram table": (BIGRAMS,),
        "a hybrid": ("model.architecture=qwen3_5_moe",),
    }
    compare({name: ("fast", *overrides) for name, overrides in cases.items()}, own)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    part, *overrides = sys.argv[1:]
    {"race": race, "collapse": collapse, "equal": equal, "rates": rates, "ideas": ideas}[part](
        *overrides
    )
