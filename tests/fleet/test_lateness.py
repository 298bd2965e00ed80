"""The measure behind `warp bench sessions`."""

import math

import pytest

from interop.bench._load import lateness
from interop.bench.sessions import Ramp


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


def test_every_try_is_reported_and_a_lucky_one_is_not_the_figure():
    shares = {10: [1, 1, 1], 20: [1, 0.5, 0.99], 30: [0.9, 0.9, 1], 40: [0.9, 0.8, 0.7]}
    ramp = Ramp({calls: [{"on_time": share} for share in shares[calls]] for calls in shares})
    report = ramp.report()
    assert report.pop("calls") == 20
    assert report.pop("spread") == {"every try": 10, "any try": 30}
    assert report.pop("ended") == "no try was on time"
    assert [one["on_time"] for one in report.values()] == [
        x for row in shares.values() for x in row
    ]
