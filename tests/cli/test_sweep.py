import csv
import json
import math
import random
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from interop.cli.sweep import app
from interop.paths import PROFILES, parse_link
from interop.settings import parse_scenario, split
from interop.sweep.estimates import estimates
from tests.cli.test_simulate import report
from tests.needs import ROOT
from warp.sim import Link


def sweep(line, *more, status=0):
    result = CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_cell_is_what_simulate_gives_whatever_the_number_of_processes(tmp_path):
    files = [tmp_path / "one.csv", tmp_path / "two.csv"]
    for jobs, file in enumerate(files, 1):
        sweep("loss=0.2 config.repeats=0,6 --runs 30 --seed 7 --jobs", jobs, "--csv", file)
    assert files[0].read_bytes() == files[1].read_bytes()
    none, usual = csv.DictReader(files[0].read_text().splitlines())
    expected = report("--loss 0.2 --runs 30 --seed 7")["both_messages_ms"]["p95"]
    assert float(usual["both_messages_ms_p95"]) == pytest.approx(expected, abs=0.05)
    assert float(none["both_messages_ms_p95"]) > expected
    assert (usual["config.repeats"], usual["seed"], usual["version"]) == ("6", "7", "1")


def test_failed_calls_count_as_the_slowest():
    (cell,) = json.loads(sweep("loss=1 --runs 1 --jobs 1 --json").stdout)["cells"]
    assert (cell["failed"], cell["both_messages_ms_p50"]) == (1, None)
    summed = estimates([1, 2, 3, math.inf])
    assert [summed[name].value for name in ("p50", "p95", "mean")] == [2, math.inf, 2]


def test_the_intervals_hold_the_true_value_95_times_in_100():
    rng = random.Random(0)
    truth = {"p50": math.log(2), "p95": math.log(20), "mean": 1}
    samples = [estimates([rng.expovariate(1) for _ in range(200)]) for _ in range(400)]
    for name, true in truth.items():
        held = sum(each[name].low <= true <= each[name].high for each in samples)
        assert 0.92 < held / 400 < 0.99, name


def test_the_same_sweep_draws_the_same_figure(tmp_path):
    files = [tmp_path / "a.svg", tmp_path / "b.SVG"]
    for file in files:
        sweep("bandwidth=64,unlimited setup=warp,ordinary --runs 1 --jobs 1 --plot", file)
    assert files[0].read_bytes() == files[1].read_bytes()
    assert "setup = ordinary" in files[0].read_text()


def test_later_settings_change_a_profile_and_changes_add_up():
    link = parse_link({"profile": "3G", "rtt": "80", "900:up.loss": "1", "500:bandwidth": "64"})
    assert link.at(0, up=True) == Link(rtt=0.08, bandwidth=768_000)
    assert link.at(0.4).bandwidth == 1_600_000
    assert link.at(0.9) == Link(rtt=0.08, bandwidth=64_000, uplink=link.at(0.9, up=True))
    assert link.at(0.9, up=True) == Link(rtt=0.08, bandwidth=64_000, loss=1)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_call_crosses_every_profile(profile):
    assert report(f"--profile {profile}")["failed"] == 0


def test_settings_reach_one_side_or_both_however_they_are_spelt():
    typed = ["Config.ICE__check-interval = 0.01", "server.dtls.versions=1.3+1.2", "--sped=OFF"]
    scenario = parse_scenario(dict(map(split, [*typed, "client.dtls.versions=1.2"])))
    assert scenario.client.ice.check_interval == scenario.server.ice.check_interval == 0.01
    assert (scenario.client.dtls.versions, len(scenario.server.dtls.versions)) == (("1.2",), 2)
    assert scenario.server.ice.lite and not scenario.server.sped


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("loss", "NAME=VALUE"),
        ("los=0.1", "did you mean loss?"),
        ("check_interval=1", "did you mean config.ice.check_interval?"),
        ("loss=0,25", "such as 0.25 for 25%"),
        ("rtt=nan", "rtt must be from 0"),
        ("x:loss=1", "a change's time"),
        ("loss=0 loss=1", "given twice"),
        ("profile=5g", "there are fios"),
        ("pq=on dtls=1.2", "needs DTLS 1.3"),
        ("config.repeats=1.5", "whole number"),
        ("config.ice.check_interval=0", "at least 0.005"),
        ("loss=0 --plot a.pdf", "several values"),
        ("loss=0,1 --plot a.jpg", "ends in .pdf"),
        ("loss=0 --csv /no/such/folder.csv", "cannot write"),
        (" ".join(f"{time}:loss=0,1" for time in range(14)), "16,384 cells"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(line, message):
    assert message in sweep(line, status=2).stderr


def test_the_example_policy_runs_in_a_sweep_and_by_itself():
    example = ROOT / "examples/repeat_policy.py"
    line = f"config.repeat_policy=default,{example}:until_answered"
    usual, own = json.loads(sweep("--runs 1 --jobs 1 --json", line).stdout)["cells"]
    assert usual["setup_bytes_p50"] != own["setup_bytes_p50"]
    printed = subprocess.check_output([sys.executable, example, "--runs", "2"], text=True)
    assert f"until_answered      0%     500 {own['setup_bytes_p50']:11}" in printed
    assert "has no function x" in sweep("", f"config.repeat_policy={example}:x", status=2).stderr
