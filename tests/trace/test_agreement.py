"""The analyser against the simulator's own record. WARP_SOAK=1 runs 1,000 seeds."""

import os

import pytest

from tests.trace.agreement import readings

SEEDS = range(1000) if os.environ.get("WARP_SOAK") == "1" else [*range(24), 291, 503, 771]


@pytest.mark.parametrize("seed", SEEDS)
def test_findings_agree_with_what_the_simulator_did(seed):
    results = {name: wrong for name, _, wrong in readings(seed)}
    assert len(results) == 4
    assert {name: wrong for name, wrong in results.items() if wrong} == {}
