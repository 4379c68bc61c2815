"""A model that was trained on chats is asked its tasks as one."""

import json
from itertools import product
from pathlib import Path

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import moe_train
from moe_train.analysis import task_model
from moe_train.cli import main
from moe_train.sampling.texts import complete

COLOURS = {"sky": "blue", "grass": "green", "coal": "black", "snow": "white"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_rows(folder / "rows.jsonl", ({"q": q, "a": a} for q, a in COLOURS.items()))
    (folder / "task.yaml").write_text(
        "task: colours\ndataset_path: json\ntest_split: test\noutput_type: generate_until\n"
        f"dataset_kwargs: {{data_files: {{test: {folder}/rows.jsonl}}, cache_dir: {folder}/c}}\n"
        "doc_to_text: q\ndoc_to_target: a\nmetric_list: [{metric: exact_match}]\n"
        "generation_kwargs: {max_gen_toks: 8}\n"
    )
    return folder / "task.yaml"


@pytest.fixture(scope="module")
def chat_run(task, quick):
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in COLOURS.items()
    ]
    write_rows(path := task.with_name("chats.jsonl"), chats * 30)
    write_rows(val := task.with_name("val.jsonl"), [{"text": "held out"}])
    data = f"data={{train: {path}, val: {val}, seq_len: 128}}"
    training = (
        "train={steps: 80, batch_size: 16}",
        "optim.lr=0.01",
        "model.hidden_size=32",
        "log.every=80",
    )
    folder = f"run.dir={task.with_name('run')}"
    return moe_train.train(None, *quick, data, *training, f"eval.tasks={task}", folder)


@pytest.fixture
def prompts(monkeypatch):
    """What the model is given, as text."""
    found = []

    def watched(model, tokenizer, rows, *args, **options):
        rows = list(rows)
        found.extend(tokenizer.decode(row.ids) for row in rows)
        return complete(model, tokenizer, rows, *args, **options)

    monkeypatch.setattr(task_model, "complete", watched)
    return found


def test_a_chat_model_scores_in_training_in_eval_and_as_an_export(chat_run, task, capsys):
    name = "tasks/colours/exact_match"
    assert chat_run.metrics[name] == 1
    export = moe_train.export(chat_run.dir, "out").dir
    for model, flags in [(chat_run.dir, []), (export, []), (export, ["--no-chat"])]:
        capsys.readouterr()
        assert main(["eval", str(model), "--tasks", str(task), "--json", *flags]) == 0
        assert (json.loads(capsys.readouterr().out)[name] == 1) == (not flags)


def test_solved_examples_are_turns_and_never_the_question_itself(chat_run, task, prompts):
    moe_train.evaluate(chat_run.dir, tasks=[str(task)], fewshot=3)
    asked = [prompt for prompt in prompts if "User" in prompt]
    assert len(asked) == len(COLOURS)
    for prompt in asked:
        assert prompt.count("Assistant:") == 4
        assert [prompt.count(f"User:\n{thing}") for thing in COLOURS] == [1, 1, 1, 1]


def test_a_run_on_text_is_asked_in_text_though_it_has_a_template(chat_run, task, tuning, prompts):
    settings = f"run.init_from={chat_run.dir}", "train.steps=1", "data.seq_len=64"
    run = moe_train.train(None, *tuning, *settings, f"eval={{tasks: {task}, tasks_fewshot: 1}}")
    assert any("sky blue\n\n" in prompt or "grass green\n\n" in prompt for prompt in prompts)
    moe_train.evaluate(run.dir, tasks=[str(task)])
    assert not any("User" in prompt for prompt in prompts)
    moe_train.evaluate(run.dir, tasks=[str(task)], chat=True)
    assert "User" in prompts[-1]


def test_a_choice_that_cannot_apply_is_refused(finished_run, task):
    with pytest.raises(moe_train.UserError, match="has no chat template"):
        moe_train.evaluate(finished_run.dir, tasks=[str(task)], chat=True)
    Path("zero.yaml").write_text(task.read_text() + "num_fewshot: 0\n")
    with pytest.raises(moe_train.UserError, match="takes no solved examples"):
        moe_train.evaluate(finished_run.dir, tasks=["zero.yaml"], fewshot=2)


@pytest.mark.parametrize(
    "flags", ["--chat", "--fewshot 1", "--encoding cp1252", "--tasks a --seq-len 8", "--tasks ,"]
)
def test_a_flag_of_eval_that_would_do_nothing_is_refused(flags, finished_run, capsys):
    assert main(["eval", str(finished_run.dir), *flags.split()]) == 2
    assert flags.split()[-2:][0].strip("-") in capsys.readouterr().err


def test_generating_tasks_get_the_answers_of_lm_evals_own_model(finished_run):
    model = moe_train.load_model(finished_run.dir)
    tokenizer = moe_train.load_tokenizer(finished_run.dir)
    ours = task_model.TaskModel(model, tokenizer, model.device, batch_size=1, chat=False)
    contexts = "The heron", "A much longer context, of which only the end fits. " * 3

    def requests(*all_settings):
        arguments = product(contexts, all_settings)
        return [Instance("generate_until", {}, each, 0) for each in arguments]

    whole, _ = HFLM.generate_until(ours, requests({"max_gen_toks": 12}))
    asked = requests({"max_gen_toks": 12, "until": [whole[-3:]]}, {"max_gen_toks": 5})
    answers = ours.generate_until(asked)
    assert answers == HFLM.generate_until(ours, asked)
    assert len(answers[0]) < len(whole)
