"""Time and peak memory of `generate --prompts` on a tiny model, as the prompts grow tenfold.

python benchmarks/many_prompts.py [ROWS ...]      # default: 1000 10000

Each size has a process of its own. A job of one row shows what starting takes, and a row's time is
what a job takes beyond that. The times are CPU seconds on one thread.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEW_TOKENS = 16
MAKE_MODEL = """
import sys, torch, transformers
from moe_train.data.chat.template import PLAIN_TEMPLATE
from moe_train.data.tokenizer import train_bpe
tokenizer = train_bpe(["User: What is 1 plus 2? Think first. Assistant:"], 300)
torch.manual_seed(0)
config = transformers.MixtralConfig(
    vocab_size=len(tokenizer), hidden_size=64, intermediate_size=64, num_hidden_layers=2,
    num_local_experts=4, num_attention_heads=2, num_key_value_heads=2, eos_token_id=0,
)
transformers.MixtralForCausalLM(config).save_pretrained(sys.argv[1])
tokenizer.chat_template = PLAIN_TEMPLATE
tokenizer.save_pretrained(sys.argv[1])
"""


def run_python(*arguments):
    """Return the CPU seconds and the peak megabytes of Python with those arguments."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def measure(model, rows, name):
    prompts = model.with_name(f"{name}.jsonl")
    out = model.with_name(f"{name}-out.jsonl")
    with prompts.open("w") as file:
        for n in range(rows):
            question = f"What is {n % 997} plus {n % 89}?" + " Think first." * (n % 4)
            print(json.dumps({"prompt": question, "answer": str(n % 997 + n % 89)}), file=file)
    options = "--prompts", prompts, "--out", out, "--max-new-tokens", NEW_TOKENS
    result = run_python("-m", "moe_train", "generate", model, *options)
    with out.open() as file:
        assert sum(1 for _ in file) == rows
    return result


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        run_python("-c", MAKE_MODEL, model)
        measure(model, 1, "warm-up")  # which may compile the kernels
        start, start_peak = measure(model, 1, "start")
        lines = ["| Rows | Seconds | ms a row | Peak MB |", "|---|---|---|---|"]
        lines.append(f"| 1 | {start:.1f} | | {start_peak:.0f} |")
        for rows in sizes:
            seconds, peak = measure(model, rows, rows)
            each = 1000 * (seconds - start) / rows
            lines.append(f"| {rows:,} | {seconds:.1f} | {each:.2f} | {peak:.0f} |")
        print("\n".join(lines))


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [1_000, 10_000])
