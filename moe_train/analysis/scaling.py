"""Fits loss against compute, and predicts a larger run.

A loss follows `floor + scale * budget ** -exponent`. At each budget the best depth is the lowest
point of an isoFLOP curve, and it grows as a power of the budget.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_train.config.size import MOST_DEPTH

Values = NDArray[np.float64]

FEWEST_BUDGETS = 3  # since the law has three parameters
COVERAGE = 0.9  # of a prediction's interval
_EXPONENTS = np.geomspace(0.01, 1, 200)
_LEAST_NOISE = 0.005  # of a loss, relative to it: about what another seed changes
_RESAMPLES = 2000


class Trial(NamedTuple):
    """A config's results."""

    flops: float
    depth: int
    losses: Sequence[float]  # for each seed

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)


class IsoFlop(NamedTuple):
    """The trials of one budget: the best of each depth, the shallowest first."""

    flops: float
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def is_bracketed(self) -> bool:
        """Whether a shallower and a deeper model have both done worse than the best."""
        return self.best not in (self.trials[0], self.trials[-1])

    @property
    def best_depth(self) -> float:
        """The lowest point of the parabola through the best trial and its two neighbours."""
        if not self.is_bracketed:
            return self.best.depth
        place = self.trials.index(self.best)
        around = self.trials[place - 1 : place + 2]
        depths = np.log([trial.depth for trial in around])
        curvature, slope, _ = np.polyfit(depths, [trial.loss for trial in around], 2)
        return math.exp(-slope / (2 * curvature))


class Prediction(NamedTuple):
    flops: float
    depth: int
    bits_per_byte: float
    low: float  # the interval, which covers the noise of the runs but not a change in the law
    high: float


class _Curves(NamedTuple):
    """Fits to several sets of losses, with the budget in units of the largest. Each is [fits]."""

    floor: Values
    scale: Values
    exponent: Values

    def at(self, budgets: Values) -> Values:
        """[budgets] -> [fits, budgets]."""
        return self.floor[:, None] + self.scale[:, None] * budgets ** -self.exponent[:, None]


class Law:
    """The loss against the budget, along one trial for each budget."""

    def __init__(self, trials: Sequence[Trial], seed_noise: float) -> None:
        """The trials are in the order of their budgets, of which there are `FEWEST_BUDGETS`."""
        self.trials = trials
        self._largest = trials[-1].flops
        budgets = np.array([trial.flops for trial in trials]) / self._largest
        losses = np.array([trial.loss for trial in trials])
        self._fit = _fitted(budgets, losses[None])
        fitted = self._fit.at(budgets)[0]

        # A parametric bootstrap: the same fit, to losses with other noise.
        noise = max(_LEAST_NOISE, seed_noise, _misfit(losses, fitted))
        seeds = np.array([len(trial.losses) for trial in trials])
        draws = np.random.default_rng(0).normal(size=(_RESAMPLES, len(losses) + 1)) * noise
        self._refits = _fitted(budgets, fitted * (1 + draws[:, 1:] / np.sqrt(seeds)))
        self._own_noise = draws[:, :1]  # of the run that is predicted

    def __str__(self) -> str:
        floor, scale, exponent = (values.item() for values in self._fit)
        return f"{floor:.3f} + {scale:.3f} x (FLOPs / {as_flops(self._largest)})^-{exponent:.3f}"

    def losses(self, flops: Values) -> tuple[Values, Values, Values]:
        """Return the expected loss at those budgets, and the two ends of its interval."""
        budgets = flops / self._largest
        outcomes = self._refits.at(budgets) * (1 + self._own_noise)
        low, high = np.quantile(outcomes, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2], axis=0)
        return self._fit.at(budgets)[0], low, high

    def predict(self, flops: float, depth: int) -> Prediction:
        loss, low, high = (values.item() for values in self.losses(np.array([flops])))
        return Prediction(flops, depth, loss, low, high)


class Scaling:
    """Trials of at least `FEWEST_BUDGETS` budgets."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        ordered = sorted(trials, key=lambda trial: (trial.flops, trial.depth, trial.loss))
        self.isoflops = []
        for flops, of_budget in groupby(ordered, lambda trial: trial.flops):
            by_depth = groupby(of_budget, lambda trial: trial.depth)
            self.isoflops.append(IsoFlop(flops, [next(rivals) for _, rivals in by_depth]))
        self._seed_noise = _seed_noise(trials)

    def predict(self, flops: float) -> tuple[Prediction, Law]:
        """Return the best run that a budget buys, and the law that says so.

        Depths are few and far apart, so the best losses have a kink wherever a deeper model takes
        the lead. Each depth's own curve has none. The curve through the best losses is only for
        a budget that calls for a depth without one.
        """
        trend = self._depth_at(flops)
        by_depth: dict[int, list[Trial]] = defaultdict(list)
        for trial in (trial for curve in self.isoflops for trial in curve.trials):
            by_depth[trial.depth].append(trial)
        laws = {
            depth: Law(trials, self._seed_noise)
            for depth, trials in by_depth.items()
            if len(trials) >= FEWEST_BUDGETS
        }
        if trend not in laws:
            laws = {trend: Law([curve.best for curve in self.isoflops], self._seed_noise)}
        rivals = [(law.predict(flops, depth), law) for depth, law in laws.items()]
        return min(rivals, key=lambda rival: rival[0].bits_per_byte)

    def _depth_at(self, flops: float) -> int:
        """Return the best depth, as a power of the budget."""
        budgets = np.log([curve.flops for curve in self.isoflops])
        depths = np.log([curve.best_depth for curve in self.isoflops])
        slope = max(0, np.polyfit(budgets, depths, 1)[0])  # more never calls for a smaller model
        depth = math.exp(depths.mean() + slope * (math.log(flops) - budgets.mean()))
        return min(MOST_DEPTH, max(1, round(depth)))


def as_flops(flops: float) -> str:
    """Return a budget as a user would type it, such as `4.5e13`."""
    return re.sub(r"e\+0?", "e", f"{flops:.3g}")


def _fitted(budgets: Values, losses: Values) -> _Curves:
    """Fit each row of losses by least squares, with a floor of at least 0.

    For a given exponent that is a linear fit, so all exponents are tried.
    """
    x = (budgets ** -_EXPONENTS[:, None])[None]  # [1, exponents, budgets]
    y = losses[:, None]  # [fits, 1, budgets]
    centred = x - x.mean(2, keepdims=True)
    slope = (centred * y).sum(2) / np.square(centred).sum(2)
    floor = np.maximum(0, y.mean(2) - slope * x.mean(2))
    scale = (x * (y - floor[..., None])).sum(2) / np.square(x).sum(2)
    errors = np.square(floor[..., None] + scale[..., None] * x - y).sum(2)
    best = errors.argmin(1)
    fits = np.arange(len(losses))
    return _Curves(floor[fits, best], scale[fits, best], _EXPONENTS[best])


def _seed_noise(trials: Sequence[Trial]) -> float:
    """Return the relative standard deviation between seeds, pooled over the trials."""
    repeated = [trial for trial in trials if len(trial.losses) > 1]
    variances = [statistics.variance(trial.losses) / trial.loss**2 for trial in repeated]
    return math.sqrt(statistics.fmean(variances)) if variances else 0.0


def _misfit(losses: Values, fitted: Values) -> float:
    """Return the relative standard deviation of the residuals, if the fit has any freedom left."""
    freedom = len(losses) - FEWEST_BUDGETS
    return math.sqrt(np.square(losses / fitted - 1).sum() / freedom) if freedom else 0.0
