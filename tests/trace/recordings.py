"""The recordings in pcaps/, as frames to transform and as results to compare with."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.needs import ROOT
from warp import sdp
from warp.trace.capture import Capture

NAMES = sorted(path.parent.name for path in (ROOT / "pcaps").glob("*/expected.json"))


@dataclass(frozen=True)
class Recording:
    path: Path
    frames: tuple
    expected: list
    findings: list
    """The codes about the capture as a whole."""
    inputs: dict
    """The keyword arguments that give `analyse` the SDP and the keys."""


@cache
def load(name):
    directory = ROOT / "pcaps" / name
    (path,) = directory.glob("capture.pcap*")
    with path.open("rb") as file:
        capture = Capture(file)
        frames = tuple(capture)
    inputs = {
        role: sdp.parse(file.read_text())
        for role in ("offer", "answer")
        if (file := directory / f"{role}.sdp").exists()
    }
    keys = directory / "keylog.txt"
    inputs["keylog"] = keys.read_text() if keys.exists() else capture.keylog
    expected = json.loads((directory / "expected.json").read_text())
    assert expected["version"] == 1
    return Recording(path, frames, expected["sessions"], expected.get("findings", []), inputs)


def codes(session, *severities):
    return {f.code for f in session.findings if not severities or f.severity in severities}


def alarms(session):
    return codes(session, "error", "warning")


def finding(session, code):
    (found,) = [each for each in session.findings if each.code == code]
    return found
