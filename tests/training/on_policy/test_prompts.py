"""A file of prompts as a run's data, and the commands that read such a run's config."""

import json
from pathlib import Path

import pytest
import transformers

import moe_train
from moe_train.cli import main
from moe_train.errors import UserError
from tests.support.mlflow import only_run
from tests.support.pairs import TEMPLATE
from tests.support.prompts import PLAIN_SGD, grpo_settings, prompts, samples_of, terse
from tests.support.quizzes import answers_of, read_rows, write_rows
from tests.support.runs import series

SEEN = []


def noting(prompts, answer, **columns):
    SEEN.extend(zip(map(json.dumps, prompts), answer, strict=True))
    return [float(n % 2) for n in range(len(prompts))]


def trained_on(rows, *overrides, reward=None):
    settings = grpo_settings(reward)
    write_rows("prompts.jsonl", rows)
    return moe_train.train(None, *settings, "data.val=null", *overrides)


def test_a_conversation_is_asked_without_its_last_answer_which_the_reward_gets():
    Path("template.jinja").write_text(TEMPLATE)
    asks = [[{"role": "user", "content": f"{n}?"}] for n in range(9)]
    rows = [
        {"messages": [*x, {"role": "assistant", "content": f"a{n}"}]} for n, x in enumerate(asks)
    ]
    SEEN.clear()
    trained_on(rows, "data.chat_template=template.jinja", "train.steps=2", reward=noting)
    assert set(SEEN) == {(json.dumps(ask), f"a{n}") for n, ask in enumerate(asks)}


def test_a_renaming_needs_only_one_source_that_has_its_name():
    write_rows("other.jsonl", [{"problem": f"{n}!", "answer": n} for n in range(3)])
    settings = *grpo_settings(), "data.val=other.jsonl", "data.rename.problem=prompt"
    assert moe_train.describe_data(None, *settings).sources[1].documents == 3
    with pytest.raises(UserError, match=r"rename\.reslut has no effect"):
        moe_train.describe_data(None, *settings, "data.rename.reslut=answer")


def test_a_model_without_a_chat_template_is_saved_with_the_one_that_it_learnt_on():
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}]} for n in range(9)]
    moe_train.export(trained_on(rows, "train.steps=1").dir, "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    asked = tokenizer.apply_chat_template(
        rows[7]["prompt"], tokenize=False, add_generation_prompt=True
    )
    assert asked.endswith("User:\n7?\n\nAssistant:\n")


@pytest.mark.parametrize(
    ("column", "template", "asked"),
    [
        ("prompt", "template.jinja", "u:7<|endoftext|>a:"),
        ("prompt", "null", "7"),
        ("text", "template.jinja", "7"),
    ],
)
def test_a_string_is_a_users_turn_if_it_is_a_prompt_and_there_is_a_template(
    column, template, asked
):
    Path("template.jinja").write_text(TEMPLATE)
    settings = *grpo_settings(), f"data.chat_template={template}"
    write_rows("prompts.jsonl", [{column: "7"}] * 4)
    [spans] = moe_train.describe_data(None, *settings).rows[0].documents
    assert "".join(span.text for span in spans) == asked


def test_no_copy_of_a_held_out_prompt_is_trained_on():
    run = trained_on(prompts(10) * 3, "data.val_fraction=0.3", "train={steps: null, epochs: 1}")
    held_out = [answer["prompt"] for answer in answers_of(run.dir)[0]]
    trained = {sample["prompt"] for step in samples_of(run.dir).values() for sample in step}
    assert len(held_out) == len(set(held_out)) == 3
    assert trained == {row["prompt"] for row in prompts(10)} - set(held_out)


def test_rows_from_python_take_the_steps_of_their_file():
    settings = *grpo_settings(), *PLAIN_SGD
    expected = moe_train.train(None, *settings).dir
    given = [x for x in settings if not x.startswith("data.")]
    run = moe_train.train(None, *given, data=prompts(12), validation=prompts(3, 1000)).dir
    assert series(run, "grad/total") == series(expected, "grad/total")


@pytest.mark.parametrize(
    ("rows", "setting", "cause"),
    [
        (prompts(4), "train.steps=1", r"has 3 prompt\(s\) to train on.*batch_size=4"),
        (prompts(1) * 9, "train.steps=1", "no prompt left to train on"),
        ([*prompts(9), {"prompt": "x" * 30}], "data.seq_len=32", "10: its prompt of 30 tokens"),
        (prompts(9), "objective.max_new_tokens=1000000", "the model takes at most"),
        (prompts(9), "data={format: tokens, token_dtype: uint16}", "no rows to read prompts from"),
    ],
)
def test_prompts_that_cannot_serve_are_refused_before_a_run_begins(rows, setting, cause):
    with pytest.raises(UserError, match=cause):
        trained_on(rows, setting)
    assert not Path("runs").exists()


def test_data_and_plan_read_the_config():
    [train, held_out] = moe_train.describe_data(None, *grpo_settings()).sources
    assert (train.documents, held_out.documents) == (12, 3)
    sizes = [f"objective.max_new_tokens={tokens}" for tokens in (6, 100)]
    short, long = (moe_train.plan(None, *grpo_settings(), size, ranks=2) for size in sizes)
    assert short.memory["ddp"].total < long.memory["ddp"].total


def test_data_marks_no_prompt_as_learnt(capsys):
    assert main(["data", *grpo_settings()]) == 0
    shown = capsys.readouterr().out
    assert "learns from its own completions" in shown
    assert "[[" not in shown


def test_eval_takes_the_flags_of_a_reward_for_a_runs_own():
    run = trained_on(prompts(30), "train.steps=1").dir
    metrics = moe_train.evaluate(run, limit=2, max_new_tokens=1, out="answers.jsonl")
    assert metrics["val/answers"] == 2
    assert [answer["tokens"] for answer in read_rows("answers.jsonl")] == [1, 1]
    with pytest.raises(UserError, match="add --reward NAME"):
        moe_train.evaluate(run, "prompts.jsonl")
    with pytest.raises(UserError, match="go with --reward"):
        moe_train.evaluate(terse(), out="answers.jsonl")


@pytest.mark.matrix
def test_verify_compares_the_update_on_prompts():
    found = moe_train.verify(None, *grpo_settings(rows=40), "objective.kl=0.1", layouts=["zero2"])
    assert [step.mismatches for step in found.layouts["zero2"]] == [[], [], []]


@pytest.mark.matrix
def test_mlflow_gets_the_rewards_and_no_sample():
    run = moe_train.train(None, *grpo_settings(), "log.mlflow=true")
    client, logged = only_run(f"sqlite:///{run.dir.parent / 'mlflow.db'}")
    for name in ("train/reward", "rl/length", "rl/entropy", "rl/clipped", "rl/no_signal"):
        assert logged.data.metrics[name] == pytest.approx(run.metrics[name])
    assert "samples" not in {each.path for each in client.list_artifacts(logged.info.run_id)}
