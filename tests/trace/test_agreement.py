"""The analyser against the simulator's own record. WARP_SOAK=1 runs 1,000 seeds."""

import os
from collections import Counter
from functools import cache

import pytest

from tests.trace.agreement import readings

SEEDS = (
    range(1000) if os.environ.get("WARP_SOAK") == "1" else [*range(24), 95, 291, 423, 503, 632, 771]
)


read = cache(lambda seed: list(readings(seed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_findings_agree_with_what_the_simulator_did(seed):
    results = {name: wrong for name, _, wrong in read(seed)}
    assert len(results) == 4
    assert {name: wrong for name, wrong in results.items() if wrong} == {}


def test_a_costly_loss_is_named():
    tally = Counter(name for seed in SEEDS for _, names, _ in read(seed) for name in names)
    found, missed = tally["costly loss found"], tally["costly loss not found"]
    assert found >= 6 and found >= 0.98 * (found + missed)
