"""Expert and sequence parallelism, on CPU ranks that each have a network namespace and a thread.

    python benchmarks/parallel.py [traffic|link|sequence] [LAYOUT ...] [key=value ...]

It needs root and iproute2. Bytes are counted by the first rank's network interface.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product

import psutil

import moe_train
from moe_train.config.named_layouts import parse_layout
from moe_train.engines.distributed.ranks import Ranks

RATE, STEPS = "1gbit", 7
COMMON = (
    "data={train: 'builtin:reference', vocab_size: 1024, val_max_bytes: 1000}",
    "log={mlflow: false, report: false, sample_tokens: 0, diag_steps: 0, peak_tflops: 1}",
    "dynamics.enabled=false",
    f"train={{steps: {STEPS}, precision: fp32, callbacks: ['__main__:Meter']}}",
)
# 28M parameters, of which 90% are experts.
WIDE = (
    "model={hidden_size: 256, layers: 4, heads: 4, moe: {experts: 64, top_k: 8, expert_size: 128}}",
    "data={seq_len: 256, vocab_size: 4096}",
    "train.batch_size=8",
)
LONG = "model={hidden_size: 256, layers: 8, heads: 4}", "data.seq_len=8192", "train.batch_size=1"


class Meter(moe_train.Callback):
    """Writes what the steps took, and leaves before the validation and the save."""

    def __init__(self):
        self.marks = []

    def before_step(self, run):
        self.mark()

    def mark(self):
        from moe_train.engines.distributed.host import peak_memory

        sent = sum(own.bytes_sent for own in psutil.net_io_counters(pernic=True).values())
        self.marks.append((time.perf_counter(), sent))
        if len(self.marks) == int(os.environ["STEPS"]):
            import torch

            times, counts = zip(*self.marks, strict=True)
            found = {
                "seconds": [b - a for a, b in pairwise(times[1:])],
                "sent": (counts[-1] - counts[-2]),
                "peak": peak_memory(torch.device("cpu")),
            }
            print(json.dumps(found), file=sys.__stdout__, flush=True)
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os._exit(0)


def ours(layout, folder, *settings):
    base, experts, parts = parse_layout(layout)
    own = f"train={{expert_parallel: {experts}, sequence_parallel: {parts}}}", f"run.dir={folder}"
    deepspeed = base if base.startswith("zero") else None
    moe_train.train(None, *settings, *own, deepspeed=deepspeed, fsdp=base == "fsdp")


def autoep(is_grouped, *settings):
    """transformers' Qwen3-MoE under DeepSpeed's own expert parallelism, on the same rows."""
    import torch

    from moe_train.engines.distributed.host import tune_allocator, tune_process
    from moe_train.engines.distributed.ranks import join_ranks
    from moe_train.engines.zero.peers import stock_engine
    from moe_train.optim.optimizers import make_optimizer
    from moe_train.tools.bench.contestants import transformers_model
    from moe_train.training.batches import CorpusBatches
    from moe_train.training.build import build_parts
    from moe_train.training.plan import resolve
    from moe_train.training.request import read_request

    request = read_request(None, settings).on_layout("zero3+ep2", 2)
    tune_process(request.draft)
    plan = resolve(request)
    workload = plan.workload
    tune_allocator(workload)
    batches = CorpusBatches(workload, plan.corpus.train)
    meter = Meter()
    cpu = torch.device("cpu")
    model = transformers_model(workload.config, build_parts(plan, Ranks(cpu)).model.config, cpu)
    given = workload.deepspeed_settings(on_gpu=False)
    given["expert_parallel"] = {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe"}
    given["expert_parallel"]["use_grouped_mm"] = is_grouped
    with join_ranks(workload.layout, 60) as ranks:
        optimizer = make_optimizer(workload.config.optim, model)
        engine = stock_engine(model, optimizer, given)
        for step in range(1, STEPS + 1):
            meter.mark()
            for batch in batches.read(step, ranks.rank):
                ids = batch.input_ids
                engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
                engine.step()


@contextlib.contextmanager
def namespaces(rate=None):
    names = [f"moe{os.getpid()}-{node}" for node in (0, 1)]
    commands = [f"ip netns add {name}" for name in names]
    commands += [f"ip link add link0 netns {names[0]} type veth peer name link1 netns {names[1]}"]
    for node, name in enumerate(names):
        commands += [f"ip -n {name} address add 10.213.0.{node + 1}/24 dev link{node}"]
        commands += [f"ip -n {name} link set {device} up" for device in (f"link{node}", "lo")]
        limit = f"tbf rate {rate} burst 256k latency 400ms"
        commands += [f"tc -n {name} qdisc add dev link{node} root {limit}"] if rate else []
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name], check=False)


def measure(layout, *settings, rate=None, steps=STEPS, **environment):
    """Each rank's figures."""
    size = 1 if layout == "single" else 2
    shared = {"MASTER_ADDR": "10.213.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(size)}
    shared |= {"LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    shared |= {"PYTHONWARNINGS": "ignore", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    shared |= {"STEPS": str(steps), **environment}
    with namespaces(rate) as names, tempfile.TemporaryDirectory() as folder:
        script = sys.executable, __file__, "rank", layout, f"{folder}/run", *COMMON, *settings
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *script],
                env=os.environ | shared | {"RANK": str(n), "GLOO_SOCKET_IFNAME": f"link{n}"},
                stdout=subprocess.PIPE,
            )
            for n, name in enumerate(names[:size])
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit(f"{layout} failed")
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def estimates(layout, *settings):
    plan = moe_train.plan(None, *COMMON, *settings, ranks=2, device="cpu")
    return next(choice for choice in plan.ranking if choice.layout == layout)


def traffic(layouts, overrides):
    print(f"{'MB a step':<16}{'counted':>9}{'planned':>9}{'peak GB':>12}{'planned':>9}")
    for layout in layouts or ["ddp", "zero2", "zero2+ep2", "zero3", "zero3+ep2", "fsdp+ep2+sp2"]:
        found = measure(layout, *WIDE, *overrides, steps=4)[0]
        planned = estimates(layout, *WIDE, *overrides)
        sent = f"{found['sent'] / 1e6:>9.1f}{planned.traffic.total / 1e6:>9.1f}"
        held = f"{found['peak'] / 1e9:>12.2f}{planned.memory.total / 1e9:>9.2f}"
        print(f"{layout:<16}{sent}{held}", flush=True)


def link(layouts, overrides):
    print(f"{'at ' + RATE:<16}{'s a step':>9}{'MB sent':>9}")
    runs = {layout: [] for layout in layouts or ["zero3", "autoep", "zero3+ep2"]}
    for layout in 2 * list(runs):
        runs[layout].append(measure(layout, *WIDE, *overrides, rate=RATE)[0])
    for layout, own in runs.items():
        seconds = statistics.median(time for run in own for time in run["seconds"])
        print(f"{layout:<16}{seconds:>9.2f}{own[0]['sent'] / 1e6:>9.1f}")


def sequence(layouts, overrides):
    """What a long sequence adds to the peak of a short one is its activations."""
    allocators = {"resident": {}, "in use": {"MALLOC_MMAP_THRESHOLD_": "65536"}}
    for layout, (kind, allocator) in product(layouts or ["single", "ddp+sp2"], allocators.items()):
        long, short = (
            measure(layout, *LONG, *own, *overrides, steps=3, **allocator)
            for own in ([], ["data.seq_len=16"])
        )
        added = [(a["peak"] - b["peak"]) / 1e6 for a, b in zip(long, short, strict=True)]
        print(f"{layout}: {' and '.join(f'{own:,.0f}' for own in added)} MB {kind}")


if __name__ == "__main__":
    part, *arguments = sys.argv[1:]
    if part == "rank":
        with contextlib.redirect_stdout(io.StringIO()):
            if arguments[0].startswith("autoep"):  # `autoep-loop` has no grouped matmul
                autoep(arguments[0] == "autoep", *arguments[2:])
            else:
                ours(*arguments)
    else:
        given = (
            [word for word in arguments if ("=" in word) == wanted] for wanted in (False, True)
        )
        {"traffic": traffic, "link": link, "sequence": sequence}[part](*given)
