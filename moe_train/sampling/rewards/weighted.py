"""One or more rewards as one: their weighted sum."""

from collections.abc import Sequence

from moe_train.sampling.rewards.reward import Reward, RewardFunction, Scores
from moe_train.sampling.rows import Attempt


class WeightedReward:
    """Scores as a `Reward` does. If it has several, each one's values are a metric too."""

    def __init__(
        self,
        rewards: Sequence[str | RewardFunction],
        weights: Sequence[float] | None = None,
        trusted: bool = False,
    ) -> None:
        """Take each reward as `Reward` does. Without weights, each has a weight of 1."""
        self._rewards = [Reward(reward, trusted) for reward in rewards]
        self._weights = weights or [1.0] * len(rewards)

    def check(self, attempts: Sequence[Attempt]) -> None:
        for reward in self._rewards:
            reward.check(attempts)

    def score(self, attempts: Sequence[Attempt], step: int = 0, steps: int = 0) -> Scores:
        """Return the sums over the rewards that apply to each attempt, or None if none does."""
        total = Scores.none_for(attempts)
        for reward, weight, label in zip(self._rewards, self._weights, self._labels(), strict=True):
            scores = reward.score(attempts, step, steps)
            for index, value in enumerate(scores.rewards):
                if value is not None:
                    total.rewards[index] = (total.rewards[index] or 0) + weight * value
            total.extras.update(scores.extras)
            total.metrics.update(scores.metrics)
            given = [value for value in scores.rewards if value is not None]
            if len(self._rewards) > 1 and given:
                total.extras[label] = scores.rewards
                total.metrics[label] = given
        return total

    def _labels(self) -> list[str]:
        """Return the functions' own names or, if two have the same, with their modules."""
        short = [reward.name.rpartition(":")[2] for reward in self._rewards]
        if len(set(short)) == len(short):
            return short
        return [reward.name.replace(":", ".") for reward in self._rewards]
