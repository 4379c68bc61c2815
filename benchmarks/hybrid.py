"""A whole training step of a hybrid MoE, or of gpt-oss, beside transformers at its fastest.

python benchmarks/hybrid.py [text|chats|sinks ...] [--precisions bf16 fp32] [--rounds 15]

Both sides train all weights of one random model, on the same batches. Each has a process of its
own, with the allocator setting, and they take turns at each step. Ours is a real run, with its
logging and MLflow. transformers first tries each of its settings, and races with the fastest.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from random_models import CHAT_TEMPLATE, SPECIAL_TOKENS, tokenizer_json

from moe_train.config.layout import launched_layout
from moe_train.data.packing import documents_in, grouped_by_length
from moe_train.records import DTYPES, IGNORE
from moe_train.tools.bench import benchmark, contestants
from moe_train.training.batches import stored_batches
from moe_train.training.plan import complete_plan, plan_model
from moe_train.training.request import read_request
from moe_train_kernels.machine import keep_freed_memory

VOCABULARY = 8192
WARM_UP = 3
TRIALS = 3  # of each of transformers' settings, in turns. The shortest time counts


class Case(NamedTuple):
    family: str
    sizes: dict
    rows: int
    length: int
    has_chats: bool = False


CASES = {
    # Qwen3.5-35B-A3B's proportions, at an eighth of its width.
    "text": Case(
        "qwen3_5_moe_text",
        {
            **{"hidden_size": 256, "num_hidden_layers": 4},
            **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64},
            **{"linear_num_key_heads": 4, "linear_num_value_heads": 8},
            **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
            **{"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
            "shared_expert_intermediate_size": 128,
            "rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]},
        },
        rows=4,
        length=512,
    ),
    # Another family, with the published models' head size. The ops were not tuned on it.
    "chats": Case(
        "qwen3_next",
        {
            **{"hidden_size": 384, "num_hidden_layers": 4},
            **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128},
            **{"linear_num_key_heads": 3, "linear_num_value_heads": 6},
            **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            **{"num_experts": 48, "num_experts_per_tok": 6, "moe_intermediate_size": 96},
            "shared_expert_intermediate_size": 96,
        },
        rows=2,
        length=1024,
        has_chats=True,
    ),
    "sinks": Case(
        "gpt_oss",
        {
            **{"hidden_size": 256, "num_hidden_layers": 4, "sliding_window": 128},
            **{"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64},
            **{"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 256},
        },
        rows=2,
        length=1024,
    ),
}


def write_model(case, folder):
    tokenizer_file = folder / "tokenizer.json"
    folder.mkdir()
    tokenizer_file.write_text(tokenizer_json(VOCABULARY))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_file), eos_token=SPECIAL_TOKENS[0], chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": VOCABULARY, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(case.family, **case.sizes, **ids)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_data(case, path):
    """Write documents that are far longer than a sequence, or chats of 30 to 450 tokens."""
    draws = random.Random(0)

    def words(count):
        return " ".join("".join(draws.choices("abcdefghij", k=3)) for _ in range(count))

    def chat():
        turns = [("user", draws.randint(5, 100)), ("assistant", draws.randint(10, 330))]
        return {"messages": [{"role": role, "content": words(count)} for role, count in turns]}

    rows = [chat() if case.has_chats else {"text": words(20_000)} for _ in range(20)]
    rows += [chat() for _ in range(2000 * case.has_chats)]
    path.write_text("\n".join(map(json.dumps, rows)))


def config_of(case, precision, folder):
    overrides = (
        f"model.pretrained={folder}/model",
        f"data={{train: {folder}/data.jsonl, seq_len: {case.length}, val_fraction: 0.01}}",
        f"train={{batch_size: {case.rows}, micro_batch_size: {case.rows}, steps: 1000}}",
        f"train={{precision: {precision}, activation_checkpointing: false}}",
        "log.sample_tokens=0",
    )
    return complete_plan(plan_model(read_request(None, overrides))).config


def inputs_of(batch, layout):
    """Yield the arguments of each of transformers' passes over a batch.

    On a CPU its linear attention cannot keep packed documents apart, so `packed` mixes them.
    """
    parts = [batch]
    if layout == "apart":
        parts = grouped_by_length(list(documents_in(batch)), batch.valid.numel())
    for part in parts:
        labels = part.targets.roll(1, 1).index_fill(1, torch.tensor([0]), IGNORE)
        yield {"input_ids": part.input_ids, "labels": labels, "use_cache": False}


def train_transformers(pipe, config, layout):
    """Train in a plain loop. In bf16 the model has no fp32 weights."""
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    plan = complete_plan(plan_model(read_request(config, (), launched_layout(None, fsdp=False))))
    source = stored_batches(plan.workload, plan.corpus.train)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, dtype=DTYPES[config.train.precision]
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def take_step(step):
        passes = [own for batch in source.read(step, rank=0) for own in inputs_of(batch, layout)]
        started = time.perf_counter()
        for inputs in passes:
            (model(**inputs).loss / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        return contestants._measure(started)

    def seconds_with(settings):
        model.set_experts_implementation(settings[0])
        model.set_attn_implementation(settings[1])
        return take_step(1).seconds

    attentions = ["sdpa", "eager"] if model._supports_sdpa else ["eager"]
    pipe.send("ready")
    pipe.recv()
    best = min(TRIALS * [*itertools.product(["grouped_mm", "eager"], attentions)], key=seconds_with)
    seconds_with(best)
    pipe.send(f"{best[0]} experts, {best[1]} attention")
    for step in itertools.count(1):
        pipe.recv()
        pipe.send(take_step(step))


def race(name, config, layout, rounds):
    with (
        benchmark._our_run(config, None) as ours,
        benchmark._started("transformers", train_transformers, config, layout) as theirs,
    ):
        ours.wait_until_ready()
        theirs.wait_until_ready()
        settings = theirs.step()
        steps = [(ours.step(), theirs.step()) for _ in range(WARM_UP + rounds)][WARM_UP:]
    ratios = [other.seconds / own.seconds for own, other in steps]
    low, middle, high = statistics.quantiles(ratios, n=4)
    sides = list(zip(*steps, strict=True))
    times = [1000 * statistics.median(step.seconds for step in side) for side in sides]
    print(
        f"{name:<6}{config.train.precision:<6}ours {times[0]:.0f} ms, transformers {times[1]:.0f} "
        f"ms: {middle:.2f}x (quartiles {low:.2f} to {high:.2f}). It took {settings}, with "
        f"documents {layout}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--precisions", nargs="+", choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        sys.exit(f"no case is named {min(unknown)}; choose from {', '.join(CASES)}")
    for name in options.cases or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            write_model(case, Path(folder, "model"))
            write_data(case, Path(folder, "data.jsonl"))
            for precision in options.precisions or ("bf16", "fp32"):
                for layout in ("apart", "packed") if case.has_chats else ("packed",):
                    race(name, config_of(case, precision, folder), layout, options.rounds)
