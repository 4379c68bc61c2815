"""Prompts and rewards for a tiny model that learns from its own samples."""

import functools
import os
import shutil
from pathlib import Path

import transformers

from tests.support.families import saved
from tests.support.quizzes import FAILING_STEP, read_rows, write_rows

PLAIN_SGD = (
    "optim={name: sgd, lr: 0.05, schedule: constant, warmup_steps: 0, weight_decay: 0}",
    "train={clip: 0, precision: fp32}",
)


@functools.cache
def terse(family="qwen3_moe"):
    """A model that ends its text at a fifth of its tokens, so that its samples' lengths differ."""
    folder = shutil.copytree(saved(family), saved(family).with_name(f"terse-{family}"))
    transformers.GenerationConfig(eos_token_id=[*range(200, 257)]).save_pretrained(folder)
    return folder


def prompts(count, first=0):
    return [{"prompt": f"{n}{'?' * (n % 5)}", "line": n + 1} for n in range(first, first + count)]


def named(reward):
    return f"{reward.__module__}:{reward.__name__}"


def sampling_settings(rows=12, model=None):
    """Overrides for a run on so many prompts, which it writes into the working folder."""
    return (
        f"model.pretrained={model or terse()}",
        f"data.train={write_rows(Path.cwd() / 'prompts.jsonl', prompts(rows))}",
        f"data.val={write_rows(Path.cwd() / 'held.jsonl', prompts(3, 1000))}",
        "objective.max_new_tokens=6",
        "train={steps: 4, batch_size: 4}",
        "log={sample_tokens: 0, mlflow: false, report: false, peak_tflops: 1}",
    )


def grpo_settings(reward=None, **options):
    own = f"objective={{name: grpo, samples: 3, reward: {named(reward or low_ids)}}}"
    return *sampling_settings(**options), own


def low_ids(completion_ids, **columns):
    """The share of the tokens that are in the lower half of the bytes."""
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def mixed_signal(completion_ids, line, **columns):
    """As `low_ids`, but the same for all samples of some prompts, and missing for some samples."""
    rewards = zip(low_ids(completion_ids), completion_ids, line, strict=True)
    return [0.1 if n % 4 < 2 else None if ids[0] % 5 == 0 else x for x, ids, n in rewards]


def constant(completions, **columns):
    return [0.1] * len(completions)


def flaky(completion_ids, line, trainer_state, **columns):
    """As `low_ids`, except that after the step in the environment it fails on each odd line."""
    if os.environ.get(FAILING_STEP) == str(trainer_state.global_step) and line[0] < 1000:
        return [1 / (1 - n % 2) for n in line]
    return low_ids(completion_ids)


def samples_of(run):
    """A run's saved samples, by step."""
    return {int(path.stem[5:]): read_rows(path) for path in sorted(Path(run).glob("samples/*"))}
