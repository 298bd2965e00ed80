"""Reads captures of WebRTC calls, and says where the set-up spent its time or why it failed.

    capture -> grouping -> packets -> ice, handshake, flights, association -> facts
    facts -> progress, waits, legs -> findings, budget, ladder -> report -> course -> render

Only `capture`, `grouping` and `course` see every frame. The rest runs once for each call, on the
frames that `grouping` kept.
"""

from warp.trace.analysis import analyse, analyse_file
from warp.trace.capture import CaptureError
from warp.trace.model import (
    Analysis,
    Ending,
    Event,
    Finding,
    Flight,
    Frame,
    Pair,
    Peer,
    Phase,
    RttSample,
    Sample,
    Saving,
    Session,
    Step,
    Stream,
)

__all__ = [
    "Analysis",
    "CaptureError",
    "Ending",
    "Event",
    "Finding",
    "Flight",
    "Frame",
    "Pair",
    "Peer",
    "Phase",
    "RttSample",
    "Sample",
    "Saving",
    "Session",
    "Step",
    "Stream",
    "analyse",
    "analyse_file",
]
