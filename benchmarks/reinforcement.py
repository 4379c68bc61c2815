"""What a real MoE learns from its own samples. It downloads the model, 2.7 GB.

    python benchmarks/reinforcement.py format|correctness [--shuffled] [--seed N] [key=value ...]
    python benchmarks/reinforcement.py mismatch    # in bf16, with and without replay
    python benchmarks/reinforcement.py heal        # a pruned model, by two kinds of distillation
    python benchmarks/reinforcement.py curves      # draws the first two, and their controls

With `--shuffled`, the control, each batch's rewards go to its samples at random. Runs stay in
`--folder`, with their reports.
"""

import argparse
import itertools
import json
import random
import re
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

import moe_train
from moe_train.sampling.rewards.built_in import exact, final_number

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HELD_OUT = 64
JOB = (
    f"model.pretrained={MODEL}",
    "data={train: train.jsonl, val: held-out.jsonl}",
    "train={batch_size: 4, lora: {rank: 8}}",
    "log={mlflow: false, sample_tokens: 0}",
)


def asking(question, **columns):
    turns = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}]
    return {"prompt": turns, **columns}


def subtractions():
    for a, b in itertools.combinations(range(10, 100), 2):
        yield asking(f"What is {b} minus {a}? Reply with the number only.", answer=b - a)


def comparisons():
    for a, b in itertools.permutations(range(10, 100), 2):
        yield asking(f"Is {a} less than {b}? Answer yes or no.", answer="yes" if a < b else "no")


def stories():
    things = "ship", "fox", "clock", "river", "robot", "garden", "letter", "bridge", "owl", "train"
    kinds = "an old", "a lost", "a tiny", "a famous", "a silent", "a stolen", "a new", "a cold"
    asks = "Tell a story about {}.", "Describe {}.", "Write a poem on {}.", "Give advice to {}."
    for ask, kind, thing in itertools.product(asks, kinds, things):
        yield asking(ask.format(f"{kind} {thing}"))


def write_rows(rows, held_out=HELD_OUT):
    rows = list(rows)
    random.Random(0).shuffle(rows)
    for name, own in {"held-out": rows[:held_out], "train": rows[held_out:][:1000]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def bare_number(completions, answer, log_metric, **columns):
    """`exact`, which asks for the right number and nothing else. It logs the two apart."""
    texts = [turns[0]["content"].strip() for turns in completions]
    log_metric("format", fmean(text.isdigit() for text in texts))
    log_metric("correct", fmean(final_number(completions, answer)))
    return exact(completions, answer)


def yes_or_no(completions, answer, log_metric, **columns):
    """Whether the first word is the right one, in any case and whatever follows it."""
    words = [re.match(r"\W*(\w*)", turns[0]["content"])[1].lower() for turns in completions]
    rewards = [float(word == right) for word, right in zip(words, answer, strict=True)]
    log_metric("format", fmean(word in ("yes", "no") for word in words))
    log_metric("correct", fmean(rewards))
    return rewards


def shuffled(completions, answer, log_metric, prompts, **columns):
    reward = yes_or_no if isinstance(answer[0], str) else bare_number
    rewards = reward(completions, answer, log_metric)
    random.Random(str(prompts)).shuffle(rewards)
    return rewards


def at_random(completions, **columns):
    return [random.Random(str(turns)).random() for turns in completions]


def trained(name, *overrides):
    """Return the run's folder, and the lines of its metrics."""
    with redirect_stdout(sys.stderr):
        run = moe_train.train(None, *JOB, f"run.dir={name}", *overrides).dir
    return run, lines_of(run)


def lines_of(run):
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def values_of(lines, metric):
    return [line[metric] for line in lines if metric in line]


def learn(options, rows, reward, steps, *settings):
    write_rows(rows)
    learnt_from = "shuffled" if options.shuffled else reward.__name__
    _, lines = trained(
        f"{options.job}-{learnt_from}-{options.seed}",
        f"run.seed={options.seed}",
        f"objective={{name: grpo, reward: reinforcement:{learnt_from}}}",
        f"eval={{reward: reinforcement:{reward.__name__}, every: {steps // 3}}}",
        f"train.steps={steps}",
        *settings,
        *options.overrides,
    )
    for metric in ("val/reward", "val/reward/format", "val/reward/correct", "train/reward"):
        print(f"{metric:<20}", *(f"{value:.2f}" for value in values_of(lines, metric)))


def mismatch(options):
    write_rows(stories(), 1)
    for replay in ("true", "false"):
        own = f"reward: reinforcement:at_random, samples: 4, max_new_tokens: 32, replay: {replay}"
        _, lines = trained(
            f"mismatch-{replay}",
            f"objective={{name: grpo, {own}}}",
            "train={steps: 2, precision: bf16}",
            "eval.reward_max_new_tokens=1",
            *options.overrides,
        )
        for metric in ("rl/route_mismatch", "rl/mismatch_kl"):
            print(
                f"replay={replay:<6}{metric:<18}", *(f"{x:.2e}" for x in values_of(lines, metric))
            )


def heal(options, steps=16, prompts=8, tokens=32):
    """Ordinary distillation gets the teacher's own answers, to the same prompts and as long."""
    write_rows(stories(), 32)
    sampling = {"temperature": 1, "top_p": 1, "max_new_tokens": tokens}
    with redirect_stdout(sys.stderr):
        for name, count in {"train": steps * prompts, "held-out": 32}.items():
            rows = Path(f"{name}.jsonl").read_text().splitlines()[:count]
            Path(f"{name}.jsonl").write_text("\n".join(rows))
            moe_train.generate_file(MODEL, f"{name}.jsonl", f"{name}-answers.jsonl", **sampling)
            write_as_chats(f"{name}-answers.jsonl", f"{name}-chats.jsonl")
        moe_train.prune(MODEL, "pruned", keep=0.5, data="train-chats.jsonl")
    distil = "model.pretrained=pruned", f"objective={{name: distill, teacher: {MODEL}}}"
    ways = {
        "ordinary": (
            "data={train: train-chats.jsonl, val: held-out-chats.jsonl, seq_len: 128}",
            "train={epochs: 1, batch_size: 4}",
        ),
        "on-policy": (
            f"objective={{on_policy: true, max_new_tokens: {tokens}}}",
            f"train={{epochs: 1, batch_size: {prompts}}}",
        ),
    }
    students = {"pruned": Path("pruned")}
    for name, own in ways.items():
        students[name], lines = trained(name, *distil, *own, "optim.lr=2e-4", *options.overrides)
        print(f"{name}: {lines[-1]['step']} steps", flush=True)
    for name, student in students.items():
        on_own = f"{name}-answers.jsonl"
        with redirect_stdout(sys.stderr):
            moe_train.generate_file(student, "held-out.jsonl", on_own, **sampling)
            write_as_chats(on_own, f"{name}-chats.jsonl")
            losses = [
                moe_train.evaluate(model, f"{text}-chats.jsonl")["val/loss"]
                for model, text in ((student, "held-out"), (MODEL, name), (student, name))
            ]
        print(
            f"{name:<10} loss on the teacher's text {losses[0]:.3f}, the teacher's on its text "
            f"{losses[1]:.3f}, and its own there {losses[2]:.3f}",
            flush=True,
        )


def write_as_chats(answers, chats):
    with Path(answers).open() as rows, Path(chats).open("w") as out:
        for row in map(json.loads, rows):
            answer = {"role": "assistant", "content": row["completions"][0]}
            print(json.dumps({"messages": [*row["prompt"], answer]}), file=out)


def format_task(options):
    learn(options, subtractions(), bare_number, 9, "objective.max_new_tokens=16")


def correctness_task(options):
    own = "objective={max_new_tokens: 1, samples: 16}", "train.batch_size=12"
    learn(options, comparisons(), yes_or_no, 30, *own)


def curves(_):
    figure = Figure((9, 3), layout="constrained")
    legend = {}
    tasks = {
        "format": (bare_number, "What is 74 minus 36? Reply with the number only."),
        "correctness": (yes_or_no, "Is 41 less than 87? Answer yes or no."),
    }
    for axes, (job, (reward, title)) in zip(figure.subplots(1, 2), tasks.items(), strict=True):
        controls = (reward.__name__, "GRPO", "tab:blue"), ("shuffled", "shuffled rewards", "gray")
        for name, label, color in controls:
            for run in Path().glob(f"{job}-{name}-*"):  # one for each seed
                lines = lines_of(run)
                steps = [line["step"] for line in lines if "val/reward" in line]
                [legend[label]] = axes.plot(steps, values_of(lines, "val/reward"), "o-", c=color)
        axes.set(xlabel="step", ylabel="held-out reward", ylim=(-0.03, 1.03))
        axes.set_title(title, fontsize=10)
        axes.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2)
    figure.savefig("reinforcement.png", dpi=100)


JOBS = {
    "format": format_task,
    "correctness": correctness_task,
    "mismatch": mismatch,
    "heal": heal,
    "curves": curves,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--shuffled", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/reinforcement"))
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with chdir(options.folder):
        JOBS[options.job](options)


if __name__ == "__main__":
    main()
