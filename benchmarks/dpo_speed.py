"""Times DPO's step on a real MoE, beside TRL's. It downloads the model, 2.7 GB.

    python benchmarks/dpo_speed.py [--lora all|attention] [--pairs 4] [--tokens 64] [CONTESTANT ...]

Each prompt and each answer has the same number of tokens. They are random words, so two pairs have
only the chat template's first tokens in common. Each contestant has a process of its own.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ATTENTION = [f"{letter}_proj" for letter in "qkvo"]
RANK = 8


def made_up_pairs(count, tokens):
    """Return pairs whose prompt and answers each have that many tokens, with the template's."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    decoded = (
        tokenizer.decode([token], clean_up_tokenization_spaces=False)
        for token in range(1000, 12000)
    )
    words = [word for word in decoded if word[0] == " " and word[1:].isalpha()]
    rng = random.Random(0)

    def turn(role, length):
        return {"role": role, "content": "the" + "".join(rng.choices(words, k=length - 1))}

    def length_of(turns, **options):
        return len(tokenizer.apply_chat_template(turns, **options)["input_ids"])

    short = [turn("system", 2), turn("user", 1)]
    prompt_length = length_of(short, add_generation_prompt=True)
    answer_length = length_of([*short, turn("assistant", 1)]) - prompt_length
    rows = []
    for _ in range(count):
        prompt = [turn("system", 2), turn("user", 1 + tokens - prompt_length)]
        chosen, rejected = ([turn("assistant", 1 + tokens - answer_length)] for _ in range(2))
        assert length_of(prompt, add_generation_prompt=True) == tokens
        assert length_of(prompt + chosen) == length_of(prompt + rejected) == 2 * tokens
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def job(options):
    targets = f", targets: [{', '.join(ATTENTION)}]" if options.lora == "attention" else ""
    return (
        f"model.pretrained={MODEL}",
        "objective.name=dpo",
        f"data={{train: pairs.jsonl, val: held.jsonl, seq_len: {4 * options.tokens}}}",
        f"train={{batch_size: {options.pairs}, steps: {options.steps}}}",
        f"train.lora={{rank: {RANK}{targets}}}",
        "log={every: 1, mlflow: false, report: false, sample_tokens: 0, diag_steps: 0}",
        "dynamics.enabled=false",
    )


def ours(options):
    """Return the seconds of each step but the first."""
    import moe_train

    with tempfile.TemporaryDirectory(dir=".") as folder:
        run = moe_train.train(None, *job(options), f"run.dir={folder}/run")
        lines = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "train/tokens" in line]
    tokens = options.pairs * 2 * (2 * options.tokens - 1)  # a last token is only predicted
    assert steps[-1]["train/tokens"] == options.steps * tokens, steps[-1]["train/tokens"]
    return [tokens / line["train/tokens_per_sec"] for line in steps[1:]]


def ours_unshared(options):
    with patch("moe_train.objectives.preference.share_prefixes", lambda _, batch: batch):
        return ours(options)


def by_trl(experts, options):
    """With LoRA on the same matrices, in our precision, and with our allocator setting."""
    import datasets
    import peft
    import torch
    import trl
    from transformers import AutoModelForCausalLM, TrainerCallback

    from moe_train.config.loader import load_config
    from moe_train.training.precision import settle_precision
    from moe_train_kernels.machine import keep_freed_memory

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    ends = []
    keep_freed_memory(2**27)
    config = load_config(None, *job(options), "model.dtype=bf16")
    settle_precision(config, torch.device("cpu"))
    is_bf16 = config.train.precision == "bf16"
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, experts_implementation=experts)
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3]
    lora = peft.LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=ATTENTION,
        target_parameters=stacks if options.lora == "all" else None,
    )
    arguments = trl.DPOConfig(
        "trl",
        max_steps=options.steps,
        per_device_train_batch_size=options.pairs,
        gradient_checkpointing=False,
        router_aux_loss_coef=0,
        save_strategy="no",
        use_cpu=True,
        bf16=is_bf16,
    )
    rows = list(map(json.loads, Path("pairs.jsonl").read_text().splitlines()))
    data = datasets.Dataset.from_list(rows)
    trl.DPOTrainer(
        model, args=arguments, train_dataset=data, peft_config=lora, callbacks=[Clock()]
    ).train()
    return [later - earlier for earlier, later in pairwise(ends)]


CONTESTANTS = {
    "moe-train": ours,
    "moe-train-unshared": ours_unshared,
    "trl-grouped_mm": partial(by_trl, "grouped_mm"),
    "trl-eager": partial(by_trl, "eager"),
}


def measure(name, options):
    """Return the seconds of its steps, and the peak memory in bytes."""
    with redirect_stdout(sys.stderr):
        seconds = CONTESTANTS[name](options)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("contestants", nargs="*", help=f"of {', '.join(CONTESTANTS)}; default: all")
    parser.add_argument("--lora", choices=["all", "attention"], default="all")
    parser.add_argument("--pairs", type=int, default=4, help="in a step")
    parser.add_argument("--tokens", type=int, default=64, help="in a prompt, and in an answer")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    held_out, *rows = made_up_pairs(1 + options.pairs * options.steps, options.tokens)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        Path("held.jsonl").write_text(json.dumps(held_out))
        for name in options.contestants or CONTESTANTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(measure, name, options).result()
            each = ", ".join(f"{step:.1f}" for step in seconds)
            median = statistics.median(seconds)
            print(f"{name:<20}{median:>6.1f} s a step ({each}), {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
