import pytest

from moe_train.errors import UserError
from moe_train.sampling.rewards.reward import Reward
from moe_train.sampling.rows import Attempt


def reward_of(name, text, answer):
    """The reward of a text, which must be the same as a string and as a turn."""
    prompts = "?", [{"role": "user", "content": "?"}]
    attempts = [Attempt(prompt, text, [], {"answer": answer}, "f, line 7") for prompt in prompts]
    plain, as_turn = Reward(name).score(attempts).rewards
    assert plain == as_turn
    return plain


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (" Paris\n", "Paris ", 1),
        ("paris", "Paris", 0),
        ("Paris.", "Paris", 0),
        ("42", 42, 1),
        ("true", True, 1),
        ("<think>\nLyon?\n</think>\n\nParis", "Paris", 1),
        ("", "Paris", 0),
    ],
)
def test_exact(text, answer, expected):
    assert reward_of("exact", text, answer) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3 + 4 = 7.", 7),
        ("It costs $1,234,567.50!", 1234567.5),
        (r"1{,}234", 1234),
        ("12\N{NARROW NO-BREAK SPACE}000 euros", 12000),
        ("They are 1,2,3", 3),
        ("Either 1,2345", 2345),
        ("12, 345", 345),
        ("x = -5", -5),
        ("**\N{MINUS SIGN}5**", -5),
        ("a loss of -$5", -5),
        (r"-\$5", -5),
        ("pages 3-5", 5),
        ("10 - 5", 5),
        ("COVID-19", 19),
        ("+5", 5),
        ("3.50", 3.5),
        ("-.5", -0.5),
        ("It is...5", 5),
        ("007", 7),
        ("1.5e-7", 1.5e-7),
        ("3/4", 0.75),
        (r"-\frac{3}{4}", -0.75),
        (r"So \boxed{\dfrac{1}{2}}, in 3 steps", 0.5),
        ("25 m^2 of H2O", 25),
        ("答案是-42。", -42),
        ("```\n18\n```", "9 * 2 = 18\n#### 18"),
        ("0.1", 0.1),
    ],
)
def test_the_final_number_is_compared_by_its_value(text, value):
    assert reward_of("number", text, value) == 1
    assert reward_of("number", text, 99) == 0


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("-5", 5),
        ("1,234", 234),
        ("0.5", 5),
        ("7, or else 8", 7),
        ("none", 0),
        ("1/0", 0),
        ("<think>7</think>No idea", 7),
        ("9007199254740993", 9007199254740992),
        pytest.param("9" * 5000, 9, id="long"),
    ],
)
def test_another_number_is_wrong(text, answer):
    assert reward_of("number", text, answer) == 0


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ('{"b": [1, 2], "a": null}', '{"a":null,"b":[1,2]}', 1),
        ('{"b": 1.0, "a": "\\u00e9"}', {"a": "é", "b": 1}, 1),
        ('Here:\n```json\n{"a": 1}\n```\nDone.', {"a": 1}, 1),
        ("```\n[1]\n```, or rather ```[2]```", [2], 1),
        ("```true```", True, 1),
        ('{"a": "```[1]```"}', {"a": "```[1]```"}, 1),
        ("[1]", "```json\n[1]\n```", 1),
        ('{"a": true}', {"a": 1}, 0),
        ("[0]", [False], 0),
        ("[1]", 1, 0),
        ('"1"', 1, 0),
        ("[2, 1]", [1, 2], 0),
        ('{"a": 1, "b": null}', {"a": 1}, 0),
        ('{"a": 1', {"a": 1}, 0),
        ("{'a': 1}", {"a": 1}, 0),
        ("NaN", "null", 0),
        pytest.param("[" * 100_000, [], 0, id="deep"),
    ],
)
def test_json(text, answer, expected):
    assert reward_of("json", text, answer) == expected


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("exact", None, "has no answer"),
        ("exact", " ", "has no answer"),
        ("exact", float("nan"), "has no answer"),
        ("number", "many", "holds no number"),
        ("json", "{a}", "is not JSON"),
        *(
            ("number", answer, "is no plain number")
            for answer in ("0,5", "-1.234,5", "1 200", "1.200.000", "(1,200.5)", "6-", "#DIV/0!")
        ),
    ],
)
def test_an_answer_that_nothing_can_match_is_refused(name, answer, message):
    with pytest.raises(UserError, match=f"f, line 7: the reward {name} .*{message}"):
        reward_of(name, "1", answer)


@pytest.mark.parametrize("answer", ["1,200", "-1,200,000", "1,200.5", "1.200"])
def test_grouped_digits_are_a_plain_number(answer):
    assert reward_of("number", answer.replace(",", ""), answer) == 1
