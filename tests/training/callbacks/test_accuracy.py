"""`eval.reward` in a run."""

import os
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.data.corpus import prepare_corpus
from moe_train.data.tokenizer import named_tokenizer
from moe_train.errors import UserError
from moe_train.training.callbacks.alarms import Alarms, Fault
from tests.support.browser import opened
from tests.support.layouts import assert_same_run, copy_until, train_here, train_on
from tests.support.mlflow import only_run
from tests.support.quizzes import (
    FAILING_STEP,
    answers_of,
    chats,
    flaky,
    quiz_settings,
    scored_by,
    write_rows,
)
from tests.support.ranks import run_ranks
from tests.support.runs import repeatable_lines, series, status_of


@pytest.fixture(scope="module")
def settings(tuning, tmp_path_factory):
    return quiz_settings(tmp_path_factory.mktemp("quiz"), tuning)


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "run"
    return moe_train.train(None, *settings, scored_by(flaky), f"run.dir={folder}").dir


def prompts_in(store):
    tokenizer = named_tokenizer("bytes")
    text = tokenizer.decode(store.tokens.tolist(), skip_special_tokens=True)
    return {exchange.partition("a:")[0] for exchange in text.split("u:")[1:]}


def test_the_held_out_rows_are_answered_at_step_0_and_at_each_validation(run):
    corpus = prepare_corpus(moe_train.load_config(run).data)
    answers = answers_of(run)
    assert list(answers) == [0, 4, 8, 12]
    asked = {answer["prompt"] for answer in answers[12]}
    assert asked == prompts_in(corpus.val["data"])
    assert not asked & prompts_in(corpus.train["data"])
    for answer in answers[12]:
        assert answer["row"].endswith(f"chats.jsonl, line {int(answer['prompt'][:-1]) + 1}")

    assert {answer["completion"] for answer in answers[12]} == {"ok"}
    share_ok = sum(int(prompt[:-1]) % 4 > 0 for prompt in asked) / len(asked)
    rewards = series(run, "val/reward")
    assert (rewards[0], rewards[12]) == (0, share_ok)
    cut_off = series(run, "val/answers_cut_off")
    assert cut_off[0] > 0 == cut_off[12]
    assert moe_train.evaluate(run, reward="exact")["val/reward"] == share_ok


def test_training_is_the_same_without_a_reward(run, settings):
    plain = moe_train.train(None, *settings).dir
    lines = [
        {name: x for name, x in line.items() if not name.startswith(("val/reward", "val/answer"))}
        for line in repeatable_lines(run)
    ]
    assert lines == repeatable_lines(plain)


def test_a_failing_reward_stops_the_run_after_a_save_and_a_resume_makes_up_for_it(
    run, monkeypatch, capsys
):
    config = copy_until(run, 6)
    monkeypatch.setenv(FAILING_STEP, "8")
    with pytest.raises(UserError, match=r"line \d*[13579]: .*ZeroDivisionError.*Step 8 is saved"):
        moe_train.train(config)
    assert status_of(config.parent)["outcome"] == "failed"
    answers = answers_of(config.parent)
    assert list(answers) == [0, 4, 8]
    assert {answer["reward"] for answer in answers[8]} == {None}

    monkeypatch.delenv(FAILING_STEP)
    resumed = moe_train.train(config).dir
    printed = capsys.readouterr().out
    assert "resuming after step 8" in printed
    assert f"[reward] 12  {series(run, 'val/reward')[12]:.4f} on" in printed
    assert "reward at step 0" in printed
    assert answers_of(resumed) == answers_of(run)
    for name in ("train/loss", "val/loss", "val/reward"):
        assert series(resumed, name) == series(run, name)


def test_a_fork_has_its_parents_answers_up_to_its_step(run):
    parent = f"run.fork_from={run}/checkpoints/step-000006"
    fork = moe_train.train(run / "config.yaml", parent, "run.dir=fork", "train.steps=7").dir
    answers = answers_of(fork)
    assert list(answers) == [0, 4, 7]
    assert answers[0] == answers_of(run)[0]


@pytest.mark.matrix
def test_a_rollback_drops_the_answers_of_the_steps_that_it_undoes(run, monkeypatch):
    kept = {}

    def on_step(self, seen, result):
        kept[seen.step] = list(answers_of(seen.dir))
        is_first_try = seen.step == 10 and not status_of(seen.dir)["rollbacks"]
        self.fault = Fault(9, "a spike") if is_first_try else None

    monkeypatch.setattr(Alarms, "on_step", on_step)
    again = moe_train.train(copy_until(run, 6), "recovery.max_rollbacks=1").dir
    assert status_of(again)["rollbacks"][0]["to_step"] == 6
    assert kept[7] == [0, 4]
    assert list(answers_of(again)) == list(series(again, "val/reward")) == [0, 4, 8, 12]


def test_a_held_out_pair_is_not_asked_if_another_pair_trains_on_its_prompt(tuning):
    pairs = [{"prompt": f"{n // 2}?", "chosen": "ok", "rejected": f"{n}"} for n in range(60)]
    own = "objective.name=dpo", "train.steps=1", "data={val_fraction: 0.4, seq_len: 64}"
    settings = quiz_settings(Path.cwd(), tuning, pairs)
    run = moe_train.train(None, *settings, *own, scored_by("exact")).dir
    corpus = prepare_corpus(moe_train.load_config(run).data)
    held, trained = prompts_in(corpus.val["data"]), prompts_in(corpus.train["data"])
    assert held & trained
    assert {answer["prompt"] for answer in answers_of(run)[0]} == held - trained


def test_what_cannot_be_scored_is_refused_before_the_run_is_recorded(quick, settings):
    with pytest.raises(UserError, match="validation data is plain text"):
        moe_train.train(None, *quick, "eval.reward=exact")
    with pytest.raises(UserError, match=r"line \d+: the reward number .* holds no number"):
        moe_train.train(None, *settings, "eval.reward=number")
    with pytest.raises(UserError, match="token by token"):
        moe_train.load_config("masked", "eval.reward=exact")
    assert not list(Path().glob("runs/*"))


def test_the_report_shows_answers_beside_step_0s_as_text_and_only_in_the_run(browser, run):
    markup = "</pre><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7 * 7 }}"
    folder = copy_until(run, 12).parent
    for step, answers in answers_of(folder).items():
        marked = {"prompt": f"Q{markup}", "answer": f"A{markup}", "completion": f"{step}{markup}"}
        write_rows(folder / f"answers/step-{step:06d}.jsonl", [answers[0] | marked, *answers[1:]])
    page = opened(browser, moe_train.report(folder), 360)
    first = page.locator(".answers").first
    assert first.locator("pre").all_inner_texts() == [f"{x}{markup}" for x in ("Q", "A", 0, 12)]
    assert first.locator("figcaption").nth(2).inner_text().startswith("Step 0: reward 0")
    assert "Reward" in page.locator("figcaption b").all_inner_texts()
    assert "reward at step 0" in page.locator("dt").all_inner_texts()
    assert "onerror" not in (folder / "report-without-text.html").read_text()


@pytest.mark.matrix
def test_a_run_from_scratch_answers_its_own_validation_file_and_tells_mlflow(quick, capsys):
    own = (
        f"data.train={write_rows('chats.jsonl', chats()[:50])}",
        f"data.val={write_rows('held.jsonl', chats()[50:])}",
        "data={tokenizer: bytes, seq_len: 64}",
        "eval.reward_limit=4",
        "log.mlflow=true",
    )
    plain = (key for key in quick if not key.startswith("data.vocab_size"))
    run = moe_train.train(None, *plain, *own, scored_by("exact")).dir
    assert "4 answers were cut off by eval.reward_max_new_tokens (6)" in capsys.readouterr().out
    assert series(run, "val/answers") == {0: 4, 5: 4}
    assert all("held.jsonl" in answer["row"] for answer in answers_of(run)[5])
    client, logged = only_run(f"sqlite:///{run.parent}/mlflow.db")
    history = client.get_metric_history(logged.info.run_id, "val/reward")
    assert {metric.step: metric.value for metric in history} == series(run, "val/reward")


STEADY = "optim={name: sgd, lr: 0.3}", "train.steps=4", "eval.every=2", "data.truncate=true"
LAYOUTS = "ddp", "fsdp", "zero1", "zero2", "zero3", "zero2+ep2", "fsdp+ep2", "zero3+ep2+sp2"


@pytest.mark.matrix
@pytest.mark.parametrize(("layout", "rows"), [*((layout, 5) for layout in LAYOUTS), ("zero3", 1)])
def test_every_layout_gives_the_same_answers(layout, rows, settings):
    overrides = *settings, *STEADY, scored_by(flaky), f"eval.reward_limit={rows}"
    expected = train_on("single", 1, None, *overrides)
    actual = train_on(layout, 2, None, *overrides)
    assert answers_of(actual) == answers_of(expected)
    assert len(answers_of(actual)[4]) == rows
    assert_same_run(actual, expected, 1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["single", "zero3+ep2"])
def test_answering_changes_no_bit_of_noisy_self_balancing_routers(layout, quick):
    overrides = (
        *(key for key in quick if not key.startswith("data.vocab_size")),
        f"data.train={write_rows('chats.jsonl', chats())}",
        "data={tokenizer: bytes, seq_len: 64, val_fraction: 0.1}",
        "model={dropout: 0.1, moe: {noise: 0.1, capacity_factor: 1.5}}",
        "balance.bias_rate=0.01",
        "eval.every=2",
    )
    plain = train_on(layout, 2, None, *overrides)
    scored = train_on(layout, 2, None, *overrides, scored_by("exact"))
    assert list(answers_of(scored)) == [0, 2, 4, 5]
    weights = (moe_train.load_model(run).state_dict() for run in (scored, plain))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def train_until_the_reward_fails(*overrides):
    os.environ[FAILING_STEP] = "2"
    with pytest.raises(UserError) as caught:
        train_here("fsdp", None, *overrides)
    return str(caught.value)


@pytest.mark.matrix
def test_all_ranks_save_and_stop_when_the_reward_fails(settings):
    overrides = *settings, *STEADY, scored_by(flaky), "run.dir=run"
    [message] = set(run_ranks(2, train_until_the_reward_fails, *overrides))
    assert "ZeroDivisionError" in message
    assert moe_train.evaluate("run")["step"] == 2
    resumed = train_on("zero3", 2, "run")  # which answers before any loss has been computed
    assert list(series(resumed, "val/reward")) == [0, 2, 4]
