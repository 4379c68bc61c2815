"""Scores a rank's completions, and describes all ranks' samples of one batch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import NamedTuple

from moe_train.sampling.rewards.reward import Scores
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.sampling.texts import Completed
from moe_train.tracking.answers import Answer


class Graded(NamedTuple):
    """What one rank's samples have earned. It goes to all the others."""

    groups: list[list[Answer]]  # by prompt
    surprise: float  # the sum of their tokens' negative log-probabilities
    logged: dict[str, list[float]]  # by the reward

    def metrics(self) -> dict[str, float]:
        answers = list(chain(*self.groups))
        tokens = sum(answer.tokens for answer in answers)
        metrics = {
            "rl/length": tokens / len(answers),
            "rl/cut_off": fmean(answer.cut_off for answer in answers),
            "rl/entropy": self.surprise / tokens,  # of which each drawn token gives an estimate
        }
        return metrics | {f"rl/reward/{name}": fmean(each) for name, each in self.logged.items()}

    def reward_metrics(self) -> dict[str, float]:
        by_group = [[x.reward for x in group if x.reward is not None] for group in self.groups]
        metrics = {"rl/no_signal": fmean(len(set(rewards)) < 2 for rewards in by_group)}
        if any(by_group):
            metrics["train/reward"] = fmean(chain(*by_group))
            spreads = (stdev(rewards) if rewards[1:] else 0 for rewards in by_group)
            metrics["rl/reward_std"] = fmean(spreads)
        return metrics


def grade(
    completed: Sequence[Completed], reward: WeightedReward | None, step: int, steps: int
) -> Graded:
    """Score all completions in one call of the reward, if there is one."""
    attempts = [attempt for each in completed for attempt in each.attempts()]
    scores = reward.score(attempts, step, steps) if reward else Scores.none_for(attempts)
    answers = scores.answers(attempts)
    size = len(completed[0].texts)
    groups = [answers[start : start + size] for start in range(0, len(answers), size)]
    logprobs = (x.logprobs or () for each in completed for x in each.completions)
    return Graded(groups, -sum(map(sum, logprobs)), scores.metrics)


def joined(parts: Sequence[Graded]) -> Graded:
    logged: dict[str, list[float]] = defaultdict(list)
    for name, values in chain.from_iterable(part.logged.items() for part in parts):
        logged[name] += values
    groups = [group for part in parts for group in part.groups]
    return Graded(groups, sum(part.surprise for part in parts), logged)
