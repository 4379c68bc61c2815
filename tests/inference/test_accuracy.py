"""`eval --reward`."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.cli import main
from moe_train.data.tokenizer import named_tokenizer
from moe_train.errors import UserError
from tests.support.families import roomy, saved, stock
from tests.support.pairs import TEMPLATE
from tests.support.quizzes import read_rows, write_rows

PROMPTS = "one", "twenty-two", "3?", "and a fourth"


def greedy(model, tokenizer, ids):
    """What transformers writes after the tokens."""
    output = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


def test_a_chats_last_answer_is_held_back_and_compared_with_the_greedy_one(caplog):
    model, tokenizer = stock(saved("olmoe")), named_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    rows, expected = [], []
    for number, prompt in enumerate(PROMPTS):
        turns = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
        expected.append(greedy(model, tokenizer, asked["input_ids"]))
        answer = expected[-1] if number else "something else"
        rows.append({"messages": [*turns, {"role": "assistant", "content": answer}]})
    options = {"tokenizer": tokenizer, "max_new_tokens": 5, "out": "new/answers.jsonl"}
    metrics = moe_train.evaluate(model, rows, reward="exact", **options)
    answers = read_rows("new/answers.jsonl")
    assert [answer["completion"] for answer in answers] == expected
    assert [answer["reward"] for answer in answers] == [0, 1, 1, 1]
    assert metrics == {
        "val/reward": 0.75,
        "val/answers": 4,
        "val/answers_cut_off": 1,
        "val/answer_tokens": 5,
    }
    assert "4 of 4 answers were cut off by --max-new-tokens (5)" in caplog.text


def test_the_command_takes_a_users_reward_a_limit_and_steering(capsys):
    write_rows("rows.jsonl", [{"problem": text, "worth": len(text)} for text in PROMPTS])
    Path("own_reward.py").write_text(
        "def worth(completions, worth, log_metric, log_extra, **columns):\n"
        "    log_metric('most', max(worth))\n"
        "    log_extra('twice', [2 * value for value in worth])\n"
        "    return [None, *worth[1:]]\n"
    )
    command = ["eval", str(saved("olmoe")), "--data=rows.jsonl", "--reward=own_reward:worth"]
    command += ["data.rename.problem=prompt"]
    command += ["--limit=3", "--max-new-tokens=5", "--out=answers.jsonl", "--json"]
    assert main(command) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert [metrics[f"val/{name}"] for name in ("reward", "answers", "reward/most")] == [6, 2, 10]
    plain = read_rows("answers.jsonl")
    assert [answer["extras"]["twice"] for answer in plain] == [6, 20, 4]
    assert main([*command, "--ablate=0:0,0:1,1:0,1:1"]) == 0
    assert read_rows("answers.jsonl") != plain


def test_a_renaming_is_refused_unless_some_row_has_its_name():
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2", "result": "3"}]
    model, options = saved("olmoe"), {"reward": "exact", "max_new_tokens": 1}
    with pytest.raises(UserError, match=r"rename\.reslut has no effect"):
        moe_train.evaluate(model, rows, "data.rename.reslut=answer", limit=1, **options)
    with pytest.raises(UserError, match=r"rename\.reslut has no effect"):
        moe_train.generate_file(model, rows, "out.jsonl", "data.rename.reslut=answer", **options)
    assert not Path("out.jsonl").exists()
    metrics = moe_train.evaluate(model, rows, "data.rename.result=answer", limit=1, **options)
    assert metrics["val/answers"] == 1


def test_the_loss_with_fewer_experts_is_that_of_a_model_with_an_edited_config():
    edited = shutil.copytree(saved("olmoe"), Path("edited"))
    settings = json.loads((edited / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(settings | {"num_experts_per_tok": 1}))
    rows = [{"text": " ".join(PROMPTS)}]
    steered = moe_train.evaluate(saved("olmoe"), rows, experts_per_token=1)["val/loss"]
    assert steered == pytest.approx(moe_train.evaluate(edited, rows)["val/loss"], abs=1e-6)
    assert steered != pytest.approx(moe_train.evaluate(saved("olmoe"), rows)["val/loss"], abs=1e-4)


def test_a_failing_reward_names_the_line_and_the_answers_are_kept():
    write_rows("rows.jsonl", [{"prompt": text} for text in PROMPTS])

    def reward(prompts, **columns):
        return [math.nan if prompt == "3?" else 0 for prompt in prompts]

    with pytest.raises(UserError, match=r"rows\.jsonl, line 3: the reward reward returned nan"):
        moe_train.evaluate(saved("olmoe"), "rows.jsonl", reward=reward, max_new_tokens=2, out="a")
    assert tuple(answer["prompt"] for answer in read_rows("a")) == PROMPTS


@pytest.mark.matrix
def test_by_default_there_is_room_for_twice_the_longest_answer():
    model = stock(roomy("olmoe"))
    model.lm_head.weight.data.zero_()  # so that it never ends
    options = {"reward": "exact", "tokenizer": named_tokenizer("bytes")}
    rows = [{"prompt": "?", "completion": "x" * 140, "answer": "1"}]
    assert moe_train.evaluate(model, rows, **options)["val/answer_tokens"] == 280


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "exact"}, "line 1: the reward exact needs the column 'answer'"),
        ({"reward": "exact", "out": "rows.jsonl"}, "exists and holds no answers"),
        ({"reward": "exact", "out": "rows.jsonl/a"}, "no writable folder"),
        ({"reward": "exact", "data": None}, "is not a run"),
        ({"reward": "exact", "seq_len": 8}, "cannot go with"),
        ({"reward": "exact", "max_new_tokens": 0}, "at least 1"),
        ({"out": "answers.jsonl"}, "go with --reward"),
    ],
)
def test_mistakes_are_refused(options, message):
    write_rows("rows.jsonl", [{"prompt": "?"}])
    with pytest.raises(UserError, match=message):
        moe_train.evaluate(saved("olmoe"), **{"data": "rows.jsonl"} | options)
