"""Input far past each main limit is refused by a process that has little memory to spare."""

import json
import subprocess
import sys

import pytest

from tests.limits.floods import FLOODS
from tests.needs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_AS")


@pytest.fixture(scope="module")
def outcomes():
    """One process runs them all, since its imports take longer than most floods."""
    command = [sys.executable, "-m", "tests.limits.floods"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_is_refused_under_a_memory_cap(outcomes, name):
    assert FLOODS[name][1] in outcomes[name]
