"""Chooses some of a run's newest answers, to show beside its first."""

import json
from itertools import chain, zip_longest
from typing import NamedTuple

from moe_train.config.run_folder import RunFolder
from moe_train.tracking.answers import Answer, read_answers

_SHOWN_ROWS = 12
_SHOWN_CHARACTERS = 2000


class ShownRow(NamedTuple):
    prompt: str
    expected: str | None
    answers: dict[int, Answer]  # by step


class ShownAnswers(NamedTuple):
    rows: list[ShownRow]
    total: int  # of the newest answers


def shown_answers(folder: RunFolder) -> ShownAnswers | None:
    """Return rows whose reward rose, fell, stayed low and stayed high, taken in turn."""
    files = folder.answer_files()
    if not files:
        return None
    first_step, last_step = min(files), max(files)
    newest = read_answers(files[last_step])
    earlier = read_answers(files[first_step]) if first_step < last_step else []
    # By its content, since a resumed run's data may have moved or changed.
    earlier_by_row = {_content_of(answer): answer for answer in earlier}
    by_outcome: dict[tuple[int, bool], list[ShownRow]] = {}
    best = max((answer.reward or 0 for answer in newest), default=0)
    for answer in newest:
        before = earlier_by_row.get(_content_of(answer))
        by_step = {first_step: before, last_step: answer} if before else {last_step: answer}
        change = (answer.reward or 0) - ((before or answer).reward or 0)
        outcome = (change > 0) - (change < 0), answer.reward == best
        by_outcome.setdefault(outcome, []).append(_shown_row(by_step))
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_outcome.values())))
    return ShownAnswers(list(in_turn)[:_SHOWN_ROWS], len(newest)) if newest else None


def _content_of(answer: Answer) -> str:
    return json.dumps([answer.prompt, answer.answer])


def _shown_row(by_step: dict[int, Answer]) -> ShownRow:
    newest = by_step[max(by_step)]
    prompt = newest.prompt
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
    expected = newest.answer
    if not isinstance(expected, str | None):
        expected = json.dumps(expected, ensure_ascii=False)
    answers = {
        step: answer._replace(completion=_shortened(answer.completion))
        for step, answer in by_step.items()
    }
    return ShownRow(_shortened(prompt), expected and _shortened(expected), answers)


def _shortened(text: str) -> str:
    """Leave out the middle of a long text, since a question or a result is usually at its end."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
