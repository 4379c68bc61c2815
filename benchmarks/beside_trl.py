"""Times a step of DPO or GRPO on a real MoE, beside TRL's. It downloads the model, 2.7 GB.

    python benchmarks/beside_trl.py dpo|grpo [--lora all|attention] [--tokens N] [CONTESTANT ...]

For `dpo`, a step has 4 pairs. Each prompt and each answer is `--tokens` random words, so two pairs
have only the chat template's first tokens in common.

For `grpo`, a step has 8 samples of each of 4 prompts. They ask for stories, which go on until they
are cut off at `--tokens`. Rewards are random, so every sample has an advantage and is trained on.

Each contestant has a process of its own. A first step is not timed, unless it is the only one.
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
ROWS_A_STEP = 4
SAMPLES = 8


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


def story_prompts(count, _):
    asks = (f"Write a long story about a ship with {sails} sails." for sails in range(3, 3 + count))
    return [{"prompt": [{"role": "user", "content": ask}]} for ask in asks]


def at_random(completions, **columns):
    return [random.random() for _ in completions]


def settings(options):
    targets = f", targets: [{', '.join(ATTENTION)}]" if options.lora == "attention" else ""
    own = "objective.name=dpo", f"data.seq_len={4 * options.tokens}"
    if options.job == "grpo":
        sampling = f"samples: {SAMPLES}, max_new_tokens: {options.tokens}"
        own = (
            f"objective={{name: grpo, reward: beside_trl:at_random, {sampling}}}",
            "eval.reward_max_new_tokens=1",
        )
    return (
        f"model.pretrained={MODEL}",
        "data={train: rows.jsonl, val: held.jsonl}",
        f"train={{batch_size: {ROWS_A_STEP}, steps: {options.steps}}}",
        f"train.lora={{rank: {RANK}{targets}}}",
        "log={every: 1, mlflow: false, report: false, sample_tokens: 0, diag_steps: 0}",
        "dynamics.enabled=false",
        *own,
    )


def ours(options):
    """Return the seconds of each step."""
    import moe_train

    with tempfile.TemporaryDirectory(dir=".") as folder:
        run = moe_train.train(None, *settings(options), f"run.dir={folder}/run")
        lines = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if "train/tokens" in line]
    sizes = [b - a for a, b in pairwise([0, *(line["train/tokens"] for line in steps)])]
    if options.job == "dpo":  # a last token is only predicted
        assert set(sizes) == {ROWS_A_STEP * 2 * (2 * options.tokens - 1)}
    else:
        assert all(line["rl/no_signal"] == 0 for line in steps)
    return [size / line["train/tokens_per_sec"] for size, line in zip(sizes, steps, strict=True)]


def ours_unshared(options):
    with patch("moe_train.models.shared_prefixes.enable_sharing", return_value=False):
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

        on_train_begin = on_step_end

    ends = []
    keep_freed_memory(2**27)
    config = load_config(None, *settings(options), "model.dtype=bf16")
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
    sequences = ROWS_A_STEP * (SAMPLES if options.job == "grpo" else 1)
    shared = {
        "max_steps": options.steps,
        "per_device_train_batch_size": sequences // options.trl_passes,
        "gradient_accumulation_steps": options.trl_passes,
        "gradient_checkpointing": False,
        "router_aux_loss_coef": 0,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": is_bf16,
    }
    if options.job == "grpo":
        sampling = {"num_generations": SAMPLES, "max_completion_length": options.tokens}
        arguments = trl.GRPOConfig("trl", **sampling, **shared)
        trainer = partial(trl.GRPOTrainer, reward_funcs=at_random, args=arguments)
    else:
        trainer = partial(trl.DPOTrainer, args=trl.DPOConfig("trl", **shared))
    rows = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    data = datasets.Dataset.from_list(rows)
    trainer(model, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
    return [later - earlier for earlier, later in pairwise(ends)]


JOBS = {"dpo": (made_up_pairs, 64), "grpo": (story_prompts, 16)}  # the rows, and `--tokens`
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
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contestants", nargs="*", help=f"of {', '.join(CONTESTANTS)}; default: all")
    parser.add_argument("--lora", choices=["all", "attention"], default="all")
    parser.add_argument("--tokens", type=int, help="default: 64 for dpo, and 16 for grpo")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl-passes", type=int, default=1, help="TRL's micro-batches in a step")
    options = parser.parse_intermixed_args()
    make_rows, tokens = JOBS[options.job]
    options.tokens = options.tokens or tokens
    held_out, *rows = make_rows(1 + ROWS_A_STEP * options.steps, options.tokens)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        Path("held.jsonl").write_text(json.dumps(held_out))
        for name in options.contestants or CONTESTANTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(measure, name, options).result()
            each = ", ".join(f"{step:.1f}" for step in seconds)
            median = statistics.median(seconds[1:] or seconds)
            print(f"{name:<20}{median:>6.1f} s a step ({each}), {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
