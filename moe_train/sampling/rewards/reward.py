"""Calls a reward function as TRL's `GRPOTrainer` does, and finds the row at which it fails."""

import asyncio
import copy
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Self

import transformers  # whose `TrainerState` imports peft, and so waits for its first use

from moe_train.config.seams import REWARDS
from moe_train.data.readers.rows import ANSWER
from moe_train.data.readers.turns import Message
from moe_train.errors import UserError, first_line
from moe_train.sampling.rows import Attempt
from moe_train.tracking.answers import Answer

RewardFunction = Callable[..., Any]

_OF_THE_SAMPLES = ("prompts", "completions", "completion_ids")
_OF_THE_TRAINER = ("trainer_state", "log_extra", "log_metric")


class Scores(NamedTuple):
    rewards: list[float | None]  # None where the reward does not apply to the row
    extras: dict[str, list[Any]]  # the columns that the function gave to `log_extra`
    metrics: dict[str, list[float]]  # the values that it gave to `log_metric`

    @classmethod
    def none_for(cls, attempts: Sequence[Attempt]) -> Self:
        """Return the scores of attempts that no reward has judged."""
        return cls([None] * len(attempts), {}, {})

    def answers(self, attempts: Sequence[Attempt]) -> list[Answer]:
        """Return each attempt with its scores, as it is saved."""
        extras = self.extras.items()
        return [
            Answer(
                row=attempt.place,
                prompt=attempt.prompt,
                answer=attempt.columns.get(ANSWER),
                completion=attempt.text,
                reward=self.rewards[index],
                tokens=len(attempt.ids),
                cut_off=attempt.is_cut_off,
                extras={name: values[index] for name, values in extras if index < len(values)},
            )
            for index, attempt in enumerate(attempts)
        ]


class _CallError(Exception):
    """A call that failed. The message says what the function did."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind  # which is the same if one row causes it again alone


class Reward:
    """A reward function, ready to score completions."""

    def __init__(self, reward: str | RewardFunction, trusted: bool = False) -> None:
        """Take a function, or import one by name. Code in a stored folder must be `trusted`."""
        if isinstance(reward, str):
            self.name = reward
            self._function = _import_reward(reward, trusted)
        else:
            self.name = getattr(reward, "__name__", type(reward).__name__)
            self._function = reward
        parameters = _parameters_of(self._function)
        by_keyword = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = {p.name for p in by_keyword}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        required = {p.name for p in by_keyword if p.default is p.empty}
        self._needed_columns = required - {*_OF_THE_SAMPLES, *_OF_THE_TRAINER}
        # This is also what keeps a stored config from calling any function that it likes.
        is_wrapper = self._takes_all and not self._named
        if inspect.isclass(self._function) or not (is_wrapper or self._named & {*_OF_THE_SAMPLES}):
            raise UserError(
                f"{self.name} is no reward function; write it as "
                "def reward(prompts, completions, **columns), and return a number for each"
            )

    def check_columns(self, columns: Iterable[str], place: str) -> None:
        """Refuse rows that lack a column which the function needs, before any is answered."""
        names = list(columns)
        if missing := sorted(self._needed_columns.difference(names)):
            raise UserError(
                f"{place}: the reward {self.name} needs the column {missing[0]!r}; beside the "
                f"prompt, the row has {', '.join(map(repr, names)) or 'none'}"
            )

    def check(self, attempts: Sequence[Attempt]) -> None:
        """Refuse the rows of these attempts if any completion would fail on them.

        A user's function may be slow or have effects, so only a built-in one is tried.
        """
        self.check_columns(_column_names(attempts), attempts[0].place)
        if self.name in REWARDS.built_in:
            self.score(attempts)

    def score(self, attempts: Sequence[Attempt], step: int = 0, steps: int = 0) -> Scores:
        """Return the attempts' rewards, or raise a `UserError` that names the row at fault.

        `step` and `steps` reach the function as `trainer_state.global_step` and `.max_steps`.
        """
        if not attempts:
            return Scores([], {}, {})
        self.check_columns(_column_names(attempts), attempts[0].place)
        state = transformers.TrainerState(global_step=step, max_steps=steps)
        try:
            scores = self._call(attempts, state)
        except _CallError as error:
            raise self._located(error, attempts, state) from error.__cause__
        rewards = map(self._checked_number, scores.rewards, attempts)
        return scores._replace(rewards=list(rewards))

    def _call(self, attempts: Sequence[Attempt], state: "transformers.TrainerState") -> Scores:
        scores = Scores([], {}, {})
        arguments = _sample_arguments(attempts) | {
            "trainer_state": state,
            "log_extra": lambda name, values: scores.extras.setdefault(name, []).extend(values),
            "log_metric": lambda name, x: scores.metrics.setdefault(name, []).append(float(x)),
        }
        if not self._takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._named}
        try:
            result = self._function(**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
            is_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
            scores.rewards.extend(result if is_list else [])
        except (Exception, SystemExit) as error:  # a reward that runs an answer's code may exit
            raise _CallError(_describe_raised(error), type(error).__name__) from error
        if not is_list:
            raise _CallError(f"returned {reprlib.repr(result)}; return a list of numbers", "type")
        if len(scores.rewards) != len(attempts):
            raise _CallError(
                f"returned {len(scores.rewards)} value(s) for {len(attempts)} completion(s); "
                "return one for each, and None where it does not apply",
                "count",
            )
        return scores

    def _located(
        self, error: _CallError, attempts: Sequence[Attempt], state: "transformers.TrainerState"
    ) -> UserError:
        """Return the error for the first row that fails alone in the same way, or else for all."""
        if len(attempts) == 1:
            return UserError(f"{attempts[0].place}: the reward {self.name} {error}")
        for attempt in attempts:
            try:
                self._call([attempt], state)
            except _CallError as alone:
                if alone.kind == error.kind:
                    return self._located(alone, [attempt], state)
        return UserError(f"from {attempts[0].place} on: the reward {self.name} {error}")

    def _checked_number(self, value: Any, attempt: Attempt) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(
                f"{attempt.place}: the reward {self.name} returned {reprlib.repr(value)} for the "
                f"completion {attempt.text!r:.80}; return a finite number, or None where it does "
                "not apply"
            )
        return number


def _import_reward(name: str, trusted: bool) -> RewardFunction:
    try:
        checked = REWARDS.check(name)
    except ValueError as error:
        raise UserError(f"reward: {error}") from error
    function: RewardFunction = REWARDS.load(checked, trusted)
    return function


def _parameters_of(function: RewardFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some of Python's own functions have no signature
        return []


def _column_names(attempts: Sequence[Attempt]) -> list[str]:
    return list(dict.fromkeys(name for attempt in attempts for name in attempt.columns))


def _sample_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """Return a list for each argument. They are copies, which the function is free to change."""
    arguments = {
        name: [copy.deepcopy(attempt.columns.get(name)) for attempt in attempts]
        for name in _column_names(attempts)
    }
    arguments["prompts"] = [copy.deepcopy(attempt.prompt) for attempt in attempts]
    arguments["completions"] = [_completion_of(attempt) for attempt in attempts]
    arguments["completion_ids"] = [list(attempt.ids) for attempt in attempts]
    return arguments


def _completion_of(attempt: Attempt) -> str | list[Message]:
    """Return the completion in its prompt's form: a string, or a list of turns."""
    if isinstance(attempt.prompt, str):
        return attempt.text
    return [{"role": "assistant", "content": attempt.text}]


def _describe_raised(error: BaseException) -> str:
    if isinstance(error, UserError):
        return f"failed: {error}"
    frame = traceback.extract_tb(error.__traceback__)[:2][-1]  # the function's own, after ours
    message = first_line(error) if isinstance(error, Exception) else error
    return f"raised {type(error).__name__}: {message} (at {frame.filename}:{frame.lineno})"


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return one loop for all async rewards, since their clients are bound to the first."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit):  # the call that exited gets it as its error
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop
