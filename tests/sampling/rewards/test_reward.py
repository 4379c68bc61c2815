import asyncio
import math
import sys
from pathlib import Path

import pytest
import torch
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import moe_train
from moe_train.errors import UserError
from moe_train.sampling.rewards.reward import Reward
from moe_train.sampling.rows import Attempt

ASKED = [{"role": "user", "content": "?"}]


def attempts(*texts, prompt="?"):
    return [
        Attempt(prompt, text, list(text.encode()), {"level": line}, f"f.jsonl, line {line}")
        for line, text in enumerate(texts, 1)
    ]


def test_trls_own_rewards_run_unchanged():
    given = attempts("<think>a</think>b", "b", prompt=ASKED)
    assert Reward("trl.rewards:think_format_reward").score(given).rewards == [1, 0]
    assert Reward(think_format_reward).score(given).rewards == [1, 0]
    assert Reward(get_soft_overlong_punishment(20, 6)).score(given).rewards == [-0.5, 0]


def test_a_reward_gets_what_trl_gives_and_may_change_it():
    def reward(prompts, completions, trainer_state, log_extra, log_metric, **rest):
        assert prompts == [ASKED, ASKED]
        assert completions == [[{"role": "assistant", "content": text}] for text in "ab"]
        assert rest == {"completion_ids": [[97], [98]], "level": [1, 2]}
        assert (trainer_state.global_step, trainer_state.max_steps) == (3, 9)
        prompts[0] += completions[0]
        log_extra("why", ["x", "y"])
        log_metric("parsed", 0.5)
        return [torch.tensor(2), None]

    scores = Reward(reward).score(attempts("a", "b", prompt=ASKED), step=3, steps=9)
    assert scores == ([2.0, None], {"why": ["x", "y"]}, {"parsed": [0.5]})
    assert len(ASKED) == 1


def test_an_async_reward_keeps_one_event_loop():
    loops = set()

    async def reward(completions):
        loops.add(asyncio.get_running_loop())
        return [text == "a" for text in completions]

    for _ in range(2):
        assert Reward(reward).score(attempts("a", "b")).rewards == [1, 0]
    assert len(loops) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: map(float, completions), r"line 2: .* raised ValueError: could not"),
        (lambda completions: [1 / (c != "x") for c in completions], r"line 2: .*test_reward.py:"),
        (lambda completions: [c == "x" and sys.exit(3) for c in completions], "line 2: .*Exit: 3"),
        (lambda completions: [0, math.nan, 0], "line 2: .* returned nan for the completion 'x'"),
        (lambda completions: [0, 0, math.inf], "line 3: .* returned inf"),
        (lambda completions: completions, "line 1: .* returned '1'"),
        (lambda completions: [1 for c in completions if c != "x"], r"line 2: .* 0 value\(s\)"),
        (lambda completions: [1], r"from f.jsonl, line 1 on: .* 1 value\(s\) for 3"),
        (lambda completions: 1.0, "line 1: .* returned 1.0; return a list"),
        (lambda completions, answer: [], "line 1: .* needs the column 'answer'.* has 'level'"),
    ],
)
def test_a_failure_names_its_row(function, message):
    with pytest.raises(UserError, match=message):
        Reward(function).score(attempts("1", "x", "3"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("exactly", "choose from exact, number, json, or name your own as package.module:function"),
        ("math:pi", "must be a function"),
        ("textwrap:fill", "is no reward function"),
        ("builtins:dict", "is no reward function"),
    ],
)
def test_only_a_reward_function_is_taken(name, message):
    with pytest.raises(UserError, match=message):
        Reward(name)


def test_a_reward_inside_a_run_needs_trust(monkeypatch):
    for name in ("run.json", "config.yaml"):
        Path(name).touch()
    Path("came_along.py").write_text("def reward(completions): return [7] * len(completions)")
    with pytest.raises(UserError, match="is code that came with"):
        Reward("came_along:reward")
    assert "came_along" not in sys.modules
    assert Reward("came_along:reward", trusted=True).score(attempts("a")).rewards == [7]
    monkeypatch.delitem(sys.modules, "came_along")


def test_a_config_takes_a_function_only_if_its_name_leads_to_it():
    config = moe_train.load_config({"eval": {"reward": think_format_reward}})
    assert config.eval.reward == "trl.rewards.format_rewards:think_format_reward"
    with pytest.raises(UserError, match=r"eval\.reward.*name your own"):
        moe_train.load_config({"eval": {"reward": lambda completions: []}})
