"""Runs the docs' commands, page by page, with tiny models and little data."""

import json
import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest

from moe_train import describe_data, evaluate, load_config
from moe_train.cli import main
from moe_train.cli.settings import split_settings
from moe_train.config.loader import read_layers
from moe_train.config.tree import flatten
from tests.support import events
from tests.support.families import roomy, saved, saved_encoder
from tests.support.pairs import pairs
from tests.support.quizzes import read_rows
from tests.support.ranks import run_ranks
from tests.support.runs import REPOSITORY, series, status_of
from tests.support.text import write_corpus

# These have placeholders. Other launchers are in cli/test_launchers.py.
SYNOPSIS = re.compile(r"\b(RUN|MODEL)\b|\[PRESET|\[layer")
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: train.jsonl}
  - {split: train_sft, path: train_sft.jsonl}
  - {split: validation, path: validation.jsonl}
---
"""
LAUNCHED = "torchrun --nproc-per-node 2 launch/train.py"


GUIDE = REPOSITORY / "docs/post-training.md"  # which makes its own data


def commands_in(page):
    return commands_of("".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)))


def commands_of(text):
    lines = text.replace("\\\n", " ").replace("make train ", "moe-train train ").splitlines()
    return [
        line
        for line in lines
        if line.startswith(("moe-train ", LAUNCHED)) and not SYNOPSIS.search(line)
    ]


PAGES = [
    page
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
    if commands_in(page) and page != GUIDE
]


def load_as_written(words):
    settings = list(takewhile(lambda word: not word.startswith("--"), words))
    source, overrides = split_settings(settings)
    return read_layers(source, overrides).config()


def smaller_where_given(config):
    """A fine-tune keeps each default that the page relies on, and only its own values shrink."""
    given = flatten(config.given())
    smaller = {"train.steps": 2, "data.seq_len": 64, "data.val_max_bytes": 200}
    return [f"{key}={value}" for key, value in smaller.items() if key in given]


def is_of_the_log(override):
    return override.startswith("log.")


def shortened(line, quick):
    line = re.sub(r"ibm-granite/\S+", str(roomy("granitemoe")), line)
    line = line.replace("1e12,2e12,4e12,8e12 --vary size.depth=1,2,3", "1e9,1.1e9,1.2e9")
    line = re.sub(r"(openai|Qwen)/\S+", str(saved("qwen3_moe", wide=True)), line)
    line = line.replace("{code: 1, reference: 1}", "{data: 1}").replace("step: 201", "step: 3")
    line = re.sub(r"HuggingFaceTB/\S+", str(saved("llama")), line).replace(
        "--trials 20", "--trials 2"
    )
    command, *words = shlex.split(line.replace(LAUNCHED, "moe-train train"), comments=True)[1:]
    words += ["--tokens=128", "--seq-len=32"] * (command in ("inspect", "prune"))
    if command not in ("train", "sweep", "verify", "data"):
        return [command, *words, *["--max-new-tokens=3"] * (command == "generate")]
    if line.startswith(f"{LAUNCHED} runs/"):
        return [command, *words, "train.steps=4"]
    if "heads" in words:
        words += [
            f"model.pretrained={saved('llama')}",
            f"model.connections.encoder={saved_encoder()}",
        ]
    if "events" in words:
        words += [
            f"data.train={events.write(Path('events.csv'))}",
            events.SETTINGS,
            "data.events.order=time",
        ]
    config = load_as_written(words)
    assert command == "verify" or config.data.train, f"no data in {line}"
    if config.is_fine_tune:
        return [command, *words, *smaller_where_given(config), *filter(is_of_the_log, quick)]
    kept = ("model.moe", "dynamics", *["data.train"] * ("data.train=" in " ".join(words)))
    kept += ("data.vocab",) * (config.data.tokenizer != "bpe" or config.data.format == "events")
    own = [override for override in quick if not override.startswith(kept)]
    layouts = ["--layouts=ddp"] * (command == "verify" and "--layouts" not in words)
    small = ["train.steps=2", "data.seq_len=64"]
    small += ["data.val_max_bytes=200"] * (config.data.val is None)
    small += ["eval.tasks_limit=2"] * bool(config.eval.tasks)
    return [command, *words, *own, *small, *layouts, *["train.steps=3"] * ("fork_from" in line)]


@pytest.fixture
def files(corpus_file, finished_run):
    Path("photos").mkdir()
    for name in ("corpus.jsonl", "more.jsonl", "shakespeare.txt", "photos/one.jpg"):
        shutil.copy(corpus_file, name)
    chats = [{"prompt": f"{n}?", "completion": f"{n + 1}"} for n in range(60)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    held_out = [{"prompt": f"{n}?", "completion": f"{n + 1}"} for n in range(60, 64)]
    Path("held-out.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    sums = [{"prompt": f"{n}+1?", "answer": f"{n + 1}"} for n in range(12)]
    for name in ("sums.jsonl", "prompts.jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, sums)))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(60))))
    Path("my_dataset").mkdir()
    Path("my_dataset/README.md").write_text(CARD)
    for seed, split in enumerate(("train", "train_sft", "validation")):
        write_corpus(Path(f"my_dataset/{split}.jsonl"), seed=seed)
    Path("questions.jsonl").write_text('{"question": "1?", "choices": ["2", "3"], "answer": 0}')
    [task] = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY / "docs/evaluation.md").read_text(), re.DOTALL
    )
    Path("my_task.yaml").write_text(task)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_succeed(page, quick, finished_run, monkeypatch):
    monkeypatch.setattr("moe_train.inference.interventions._PRICING_TOKENS", 256)
    if page.name == "evaluation.md":  # it builds on the README's
        shutil.copytree(finished_run.dir, "runs/tiny")
    for line in commands_in(page):
        arguments = shortened(line, quick)
        if "--deepspeed" in arguments:  # in processes of their own, which it leaves changed
            assert set(run_ranks(2 if LAUNCHED in line else 1, main, arguments)) == {0}, line
        else:
            assert main(arguments) == 0, line
        shutil.rmtree("runs/tiny-sweep", ignore_errors=True)
    assert {status_of(path.parent)["outcome"] for path in Path().glob("runs/*/status.json")} <= {
        "finished"
    }
    for run in (path.parent for path in Path().glob("runs/*/config.yaml")):
        assert_sound_if_left_to_the_defaults(run)


@pytest.mark.matrix
def test_the_post_training_guide_goes_from_its_data_to_an_adapter_with_the_runs_answers(quick):
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", GUIDE.read_text(), re.DOTALL):
        if language == "python":
            exec(text, {})
        for line in commands_of(re.sub(r"ibm-granite/\S+", str(roomy("granitemoe")), text)):
            arguments = shlex.split(line)[1:]
            quiet = filter(is_of_the_log, quick if arguments[0] == "train" else ())
            assert main([*arguments, *quiet]) == 0, line
    assert list(series("runs/sft", "val/reward")) == [0, 16]
    evaluate("runs/dpo", "held-out.jsonl", reward="exact", out="run.jsonl")
    assert read_rows("answers.jsonl") == read_rows("run.jsonl")


def assert_sound_if_left_to_the_defaults(run):
    if load_config(run).optim.warmup_ratio != 0.1:
        return
    report = describe_data(run)
    assert not any(source.truncated or source.left_out for source in report.sources)
    if load_config(run).train.epochs:
        first, *_, last = series(run, "val/loss").values()
        assert 3 <= report.epochs < 3.5
        assert last < first
