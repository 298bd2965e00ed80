"""Reads captures of WebRTC calls, and says where the set-up spent its time or why it failed.

    capture -> grouping -> packets -> ice, handshake, flights, association -> facts
    facts -> progress, waits -> findings, budget, ladder -> report -> render

Only `capture` and `grouping` see every frame. The rest runs once for each call, on the frames
that `grouping` kept.
"""

from warp.trace.analysis import analyse, analyse_file
from warp.trace.capture import CaptureError
from warp.trace.model import (
    Analysis,
    Finding,
    Flight,
    Frame,
    Pair,
    Peer,
    Phase,
    Saving,
    Session,
    Step,
)

__all__ = [
    "Analysis",
    "CaptureError",
    "Finding",
    "Flight",
    "Frame",
    "Pair",
    "Peer",
    "Phase",
    "Saving",
    "Session",
    "Step",
    "analyse",
    "analyse_file",
]
