"""Percentiles and means of a sample, each with a 95% confidence interval."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_TAIL = 0.025


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    """Infinite if the sample is too small to bound the value, or if failures reach this far."""


def estimates(sample: Sequence[float]) -> dict[str, Estimate]:
    """A failed call is an infinite value, which counts in percentiles and not in the mean."""
    ordered = sorted(sample)
    return {
        "p50": _percentile(ordered, 0.5),
        "p95": _percentile(ordered, 0.95),
        "mean": _mean(ordered[: bisect.bisect_left(ordered, math.inf)]),
    }


def _percentile(ordered: Sequence[float], share: float) -> Estimate:
    """By nearest rank. The bounds are values of the sample, so no distribution is assumed."""
    low, high = _ranks(len(ordered), share)
    return Estimate(
        ordered[math.ceil(share * len(ordered)) - 1],
        ordered[low - 1] if low else 0,
        ordered[high - 1] if high <= len(ordered) else math.inf,
    )


@cache
def _ranks(count: int, share: float) -> tuple[int, int]:
    """How many values lie below the true percentile is binomial; these ranks cut off its tails."""
    logs = (
        math.lgamma(count + 1)
        - math.lgamma(below + 1)
        - math.lgamma(count - below + 1)
        + below * math.log(share)
        + (count - below) * math.log(1 - share)
        for below in range(count + 1)
    )
    at_most = list(itertools.accumulate(map(math.exp, logs)))
    return bisect.bisect_right(at_most, _TAIL), bisect.bisect_left(at_most, 1 - _TAIL) + 1


def _mean(values: Sequence[float]) -> Estimate:
    """The interval is the normal one, which needs some dozens of runs."""
    if len(values) < 2:
        return Estimate(values[0] if values else math.inf, 0, math.inf)
    mean = statistics.fmean(values)
    error = statistics.stdev(values) / math.sqrt(len(values))
    margin = statistics.NormalDist().inv_cdf(1 - _TAIL) * error
    return Estimate(mean, max(mean - margin, 0), mean + margin)
