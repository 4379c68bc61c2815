"""Times a step of TRL's SFTTrainer on a real MoE, with and without `moe_train.fuse`.

    python benchmarks/fuse.py [CONTESTANT ...] [--tokens 200 2000] [--precision bf16|fp32]

It downloads the model, 2.7 GB. LoRA of rank 8 is on every matrix but the embedding: attention,
routers and experts. A step has 4 sequences of the documentation's text, which need no padding.

transformers runs at its fastest: with no activation checkpointing and no padding to a multiple,
and with the allocator setting, which all contestants get. Each has a process of its own, in which
a first step at each size is not timed. The losses are those of the first and the last step.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

from beside_trl import ATTENTION, MODEL, RANK, ROWS_A_STEP

CONTESTANTS = "fused", "grouped_mm", "eager"  # the last two are transformers' experts


def sequences(count, length):
    from transformers import AutoTokenizer

    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    ids = AutoTokenizer.from_pretrained(MODEL)(text[: 8 * count * length])["input_ids"]
    return [{"input_ids": ids[n * length : (n + 1) * length]} for n in range(count)]


def make_trainer(name, tokens, options, folder, callbacks):
    import datasets
    import peft
    import torch
    import trl
    from transformers import AutoModelForCausalLM

    import moe_train

    is_bf16 = options.precision == "bf16"
    model = AutoModelForCausalLM.from_pretrained(
        MODEL,
        dtype=torch.bfloat16 if is_bf16 else torch.float32,
        experts_implementation=None if name == "fused" else name,
    )
    if name == "fused":
        moe_train.fuse(model)
    stacks = ["router.weight", "experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=ATTENTION, target_parameters=stacks
    )
    arguments = trl.SFTConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=ROWS_A_STEP,
        learning_rate=2e-4,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=is_bf16,
    )
    data = datasets.Dataset.from_list(sequences(ROWS_A_STEP * options.steps, tokens // ROWS_A_STEP))
    return trl.SFTTrainer(
        model, arguments, train_dataset=data, peft_config=lora, callbacks=callbacks
    )


def measure(name, tokens, options):
    """Return the seconds and the loss of each step, and the peak memory in bytes."""
    from transformers import TrainerCallback

    from moe_train_kernels.machine import keep_freed_memory

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    ends = []
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        trainer = make_trainer(name, tokens, options, folder, [Clock()])
        trainer.train()
    seconds = [later - earlier for earlier, later in pairwise(ends)]
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return seconds, losses, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("contestants", nargs="*", help=f"of {', '.join(CONTESTANTS)}; default: all")
    parser.add_argument("--tokens", type=int, nargs="+", default=[200, 2000], help="in a step")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if options.steps < 2 or not set(options.contestants) <= set(CONTESTANTS):
        parser.error(f"--steps must be at least 2, and contestants among {', '.join(CONTESTANTS)}")
    for tokens in options.tokens:
        for name in options.contestants or CONTESTANTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, losses, peak = pool.submit(measure, name, tokens, options).result()
            each = ", ".join(f"{step:.2f}" for step in seconds)
            print(
                f"{tokens:>6} tokens  {name:<12}{statistics.median(seconds[1:]):>6.2f} s a step "
                f"({each}), {peak / 1e9:.1f} GB, loss {losses[0]:.4f} to {losses[-1]:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
