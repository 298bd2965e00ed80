"""`warp interop` as a user runs it. The full columns run in CI, as a step of their own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from interop.cli.interop import app
from tests import needs
from tests.interop import fixtures


def run(tmp_path, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path), "--json"])
    assert result.exit_code in (0, 1), result.output
    cells = json.loads(result.stdout)["cells"]
    assert result.exit_code == any(cell["result"] == "fail" for cell in cells)
    return {(cell["client"], cell["server"], cell["case"]): cell for cell in cells}


def failures(cells):
    return {key: cell["reason"] for key, cell in cells.items() if cell["result"] != "pass"}


@pytest.fixture
def privileges():
    fixtures.network().close()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--peer", "safari"], "no peer 'safari'; choose from warp, chromium"),
        (["--case", ""], "no case ''"),
        (["--command", "./peer"], "NAME=COMMAND"),
        (["--command", "../up=./peer"], "NAME=COMMAND"),
        (["--command", "pion=./peer"], "the name pion is taken"),
        (["--command", "mine='./peer"], "No closing quotation"),
        (["--peer", "warp", "--out", "/dev/null/report"], "Not a directory"),
    ],
)
def test_bad_usage_is_explained(arguments, complaint):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_a_missing_peer_says_how_to_install_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = CliRunner().invoke(app, ["--peer", "firefox"])
    assert result.exit_code == 2
    assert "apt install firefox-esr" in result.stderr


def test_round_trips_go_from_six_to_one(privileges, tmp_path):
    cells = run(tmp_path, "--peer", "warp", "--case", "dtls-1.2,warp,instant")
    assert failures(cells) == {}
    counts = {case: cell["round_trips"] for (_, _, case), cell in cells.items()}
    assert counts == {"dtls-1.2": 6, "warp": 2, "instant": 1}
    for cell in cells.values():
        names = {Path(name).name for name in cell["files"] if (tmp_path / name).stat().st_size}
        assert names >= {"capture.pcapng", "ladder.html", "offer.sdp", "answer.sdp", "keylog.txt"}


def test_an_outside_command_may_answer_unsupported(privileges, tmp_path):
    peer = tmp_path / "peer.sh"
    peer.write_text(
        """echo '{"contract": 1, "version": "1", "features": ["channels"]}'
        while read _; do echo '{"unsupported": "not on Fridays"}'; done"""
    )
    cells = run(tmp_path, "--command", f"mine=sh {peer}", "--case", "handshake", "--jobs", "1")
    assert failures(cells) == {
        ("mine", "warp", "handshake"): "the client: not on Fridays",
        ("warp", "mine", "handshake"): "the server: not on Fridays",
    }


@pytest.mark.parametrize(
    ("peer", "cases", "red"),
    [
        (
            "echoes-sctp-init",
            "snap,dtls-1.3",
            {(0, "snap"): "both sides have SNAP", (1, "snap"): "echoes the offer's a=sctp-init"},
        ),
        ("drops-sped", "sped,snap", dict.fromkeys([(0, "sped"), (1, "sped")], "have SPED")),
        (
            "skips-fingerprint",
            "wrong-fingerprint-*",
            {
                (0, "wrong-fingerprint-client"): "the client accepted a certificate",
                (1, "wrong-fingerprint-server"): "the server accepted a certificate",
            },
        ),
    ],
)
def test_a_faulty_peer_turns_the_right_cells_red(privileges, tmp_path, peer, cases, red):
    """`red` maps the peer's place in the pair (0 for the client) and the case to the reason."""
    needs.module("aiortc")
    failed = failures(run(tmp_path, "--peer", peer, "--case", cases, "--rtt", "50", "--jobs", "2"))
    reasons = {(key.index(peer), key[2]): reason for key, reason in failed.items()}
    assert reasons.keys() == red.keys(), reasons
    assert all(red[key] in reasons[key] for key in red), reasons


def test_ctrl_c_stops_every_peer_and_keeps_the_results_so_far(privileges, tmp_path):
    command = [sys.executable, "-m", "warp.cli", "interop", "--peer", "warp", "--jobs", "1"]
    with subprocess.Popen(
        [*command, "--out", tmp_path, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert b"pass warp" in process.stderr.readline()
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, json.loads(output)["complete"]) == (130, False)
    assert b"Traceback" not in errors
    assert len(children) == 2 and not any(Path("/proc", pid).exists() for pid in children)
    assert (tmp_path / "index.html").exists()
