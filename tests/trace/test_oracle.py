"""The oracle passes a right diagnosis of a saved cell, and fails a false or a missing one."""

import dataclasses
import shutil

import pytest

from interop.matrix import oracle
from interop.matrix.truth import FILE, Drop, Truth
from tests.trace.recordings import load

LOSSLESS, LOSSY = "peer-warp-werift-dtls-active", "peer-warp-ldc-lose-last-flight"
BOTH = {"client": 1, "server": 1}
STATES = {"client": "connected", "server": "connected"}
CLEAN = Truth("handshake", 0.2, None, STATES, BOTH, BOTH, None, (), greeted=1.0)
DROPPED = dataclasses.replace(CLEAN, drops=(Drop(0, "client", 75, "script"),), greeted=2.0)
MUTE = dataclasses.replace(CLEAN, arrived={"client": 0, "server": 0}, greeted=None)


@pytest.mark.parametrize(
    ("name", "truth", "complaint"),
    [
        (LOSSY, DROPPED, None),
        (LOSSY, CLEAN, "false    a/b/case: handshake-loss"),
        (LOSSLESS, DROPPED, "unnamed  a/b/case"),
        (LOSSLESS, MUTE, "connected, though the call never worked"),
    ],
)
def test_a_report(tmp_path, capsys, name, truth, complaint):
    for case, recording, told in ("handshake", LOSSLESS, CLEAN), ("case", name, truth):
        (cell := tmp_path / "cells/a/b" / case).mkdir(parents=True)
        for end in "capture", "server":
            shutil.copyfile(load(recording).path, cell / f"{end}.pcapng")
        for file, text in (FILE, told.to_json()), ("offer.sdp", ""), ("answer.sdp", ""):
            (cell / file).write_text(text)
    assert oracle.main(tmp_path) == (1 if complaint else 0)
    assert (complaint or "costly 1, named 1") in capsys.readouterr().out


def test_no_cells_are_no_pass(tmp_path):
    assert oracle.main(tmp_path) == 1
