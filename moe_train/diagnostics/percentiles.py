"""Percentiles of a stream of positive values, in memory that does not grow with it."""

import math
from collections import Counter

_BUCKETS_PER_E = 200  # so a percentile is within 0.25% of a real value
_SMALLEST = 1e-30


class Percentiles:
    def __init__(self, buckets: list[tuple[int, int]] | None = None) -> None:
        self._counts = Counter(dict(buckets or []))

    def add(self, value: float) -> None:
        self._counts[_bucket_of(value)] += 1

    def buckets(self) -> list[tuple[int, int]]:
        return sorted(self._counts.items())

    def at(self, percent: float) -> float:
        """Return a percentile by nearest rank, or NaN if there are no values."""
        remaining = percent * self._counts.total() / 100
        for bucket, count in self.buckets():
            remaining -= count
            if remaining <= 0:
                return 0 if bucket == _bucket_of(0) else math.exp(bucket / _BUCKETS_PER_E)
        return math.nan


def _bucket_of(value: float) -> int:
    return round(math.log(max(value, _SMALLEST)) * _BUCKETS_PER_E)
