"""The measure behind `warp bench sessions`."""

import math

import pytest

from interop.bench.sessions import lateness


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        ([0.5, 1.003, 1.023, 1.043, 9], [0, 0, 0]),
        ([1.015, 1.02, 1.052], [0.015, 0, 0.012]),
        ([1, 1.04, 1.06], [0, 0.02, 0.02]),
        ([1], [0, math.inf, math.inf]),
    ],
    ids=["steady", "jitter", "slip", "silence"],
)
def test_lateness_is_against_the_calls_own_grid(arrivals, expected):
    assert lateness(arrivals, start=1, count=3) == pytest.approx(expected, abs=1e-9)
