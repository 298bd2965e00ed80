"""Copies passed cells into pcaps/, where the tests replay them without the peers."""

import json
import shutil
from pathlib import Path

from interop.matrix.judge import shared_version
from interop.matrix.runner import Matrix
from interop.peers.stacks import REAL

DIRECTORY = Path("pcaps")
CASES = ("handshake", "warp", "dtls-1.2-passive")
"""Between them they have both DTLS versions and roles, SPED, SNAP, DCEP and audio."""

_FILES = ("capture.pcapng", "offer.sdp", "answer.sdp")
"""The capture has the keys."""
_MAY_FIND = (
    "cookie-round-trip",
    "flight-ignored",
    "slow-peer",
    "handshake-loss",
    "ice-check-loss",
    "sctp-retransmission",
)
"""The path loses nothing, but a peer that is slow or not yet ready looks as if it had."""


def refresh(matrix: Matrix, directory: Path = DIRECTORY) -> int:
    """Returns the number of calls recorded."""
    real = {stack.name for stack in REAL}
    cells = [
        cell
        for cell in matrix.cells
        if cell.result == "pass" and cell.case in CASES and {cell.client, cell.server} <= real
    ]
    cases = {case.name: case for case in matrix.cases}
    for cell in cells:
        target = directory / f"interop-{cell.client}-{cell.server}-{cell.case}"
        target.mkdir(exist_ok=True)
        for name in _FILES:
            shutil.copyfile(matrix.settings.directory / cell.directory / name, target / name)
        client, server = matrix.hellos[cell.client], matrix.hellos[cell.server]
        use = cases[cell.case].plan(
            {"client": (cell.client, client.features), "server": (cell.server, server.features)}
        )
        shared = use["client"] & use["server"]
        # What is expected comes from how the call was set up, and not from the tracer.
        session = {
            "outcome": "connected",
            "dtls_version": shared_version(use),
            "sped": "sped" in shared,
            **({"snap": "snap" in shared} if "channels" in shared else {}),
            "may_find": _MAY_FIND,
        }
        description = (
            f"{cell.client} {client.version} calls {cell.server} {server.version}: "
            f"{cases[cell.case].summary}."
        )
        expected = {"version": 1, "description": description, "sessions": [session]}
        (target / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    return len(cells)
