"""Findings about the association that carries data channels."""

from collections.abc import Iterator

from warp.sctp.packet import ChunkType
from warp.trace.facts import Facts, duration, frames, sentence
from warp.trace.model import Finding
from warp.trace.packets import SeenPacket

_SETUP = 10.0
"""Seconds after the first SCTP packet in which an event still counts as part of the set-up."""
_NOTABLE = 0.1
_ANSWERS = {"INIT": "INIT-ACK", "COOKIE-ECHO": "COOKIE-ACK", "DATA": "SACK"}
_TIMER_ADVICE = (
    "Start SCTP's timer from the RTT that ICE measured, and not at 1 to 3 s. "
    "SNAP removes the handshake altogether."
)
_SNAP_ADVICE = (
    "Check that both sides have a data section, the same a=sctp-port, and the same view of "
    "a=sctp-init: it must be in both descriptions, with different values, or in neither."
)


def faults(facts: Facts) -> Iterator[Finding]:
    association = facts.association
    if not association.segments or facts.joined_late or len(facts.senders) < 2:
        return
    first = association.segments[0].packet
    if (abort := association.abort) and abort[0].time - first.time < _SETUP:
        packet, cause = abort
        if cause or not association.first(ChunkType.SACK):
            who = sentence(facts.who(packet.side))
            message = f"{who} aborted the SCTP association" + (f": {cause}." if cause else ".")
            yield Finding("sctp-abort", "warning", message, _SNAP_ADVICE, frames([packet]))
    elif finding := _no_response(facts) or _loss(facts) or _overrun(facts):
        yield finding


def _no_response(facts: Facts) -> Finding | None:
    association = facts.association
    packets = [segment.packet for segment in association.segments]
    if not facts.ice or not facts.gave_up(packets[0].time, until=packets[-1].time):
        return None
    if association.readable:
        if association.first(ChunkType.COOKIE_ACK, ChunkType.SACK):
            return None
    elif len({packet.side for packet in packets}) == 2:
        return None
    return Finding(
        "sctp-no-response",
        "warning",
        f"{sentence(facts.who(packets[0].side))} sent SCTP packets for "
        f"{duration(packets[-1].time - packets[0].time)} and none was acknowledged, so no data "
        "channel works.",
        _SNAP_ADVICE + " aiortc also falls silent here if a=fingerprint is wrong.",
        frames(packets),
        "observed" if association.readable else "inferred",
    )


def _loss(facts: Facts) -> Finding | None:
    """The first thing that a side sent again, long enough after it that an answer was overdue."""
    association, timing = facts.association, facts.timing
    opening = [segment.packet for segment in association.segments[:8]]
    for first, again, name in association.resent:
        cost = again.time - first.time
        overdue = first in opening and cost > (timing.rtt or 0) + timing.slack
        if overdue and not _needless(facts, first, again, name):
            return Finding(
                "sctp-retransmission",
                "warning",
                f"{sentence(facts.who(first.side))} sent an SCTP {name} again after "
                f"{duration(cost)}: it or its answer was lost, or came before the peer was ready.",
                _TIMER_ADVICE,
                frames([first, again]),
                cost=cost,
            )
    return None


def _needless(facts: Facts, first: SeenPacket, again: SeenPacket, name: str) -> bool:
    """Whether the second transmission crossed an answer to the first."""
    rtt = facts.timing.rtt or 0
    if facts.timing.near(first.side):
        start, end = first.time + 0.75 * rtt, again.time + 0.75 * rtt
    else:
        start, end = max(first.time, again.time - rtt - facts.timing.slack), again.time
    return any(
        start < segment.packet.time < end
        for segment in facts.association.segments
        if segment.packet.side != first.side
        and any(chunk.name == _ANSWERS[name] for chunk in segment.chunks)
    )


def _overrun(facts: Facts) -> Finding | None:
    """Without keys, a retransmission shows only in a handshake of more than two round trips."""
    association, rtt = facts.association, facts.timing.rtt
    established, first = association.established, association.segments[0].packet
    if (
        association.readable
        or first.frame.transport == "tcp"  # Nothing is lost, but TCP holds small packets back.
        or facts.snap is not False
        or not (established and facts.finished and rtt)
    ):
        return None
    flights_end = max(flight.end for flight in facts.flights.values())
    cost = established.time - max(first.time, flights_end) - 2 * rtt
    if cost < max(_NOTABLE, rtt / 4) + facts.timing.slack:
        return None
    message = (
        f"SCTP's handshake took {duration(cost)} more than its two round trips: a packet was "
        "lost, or came before the peer was ready."
    )
    evidence = frames([first, established])
    return Finding(
        "sctp-retransmission", "warning", message, _TIMER_ADVICE, evidence, "inferred", cost
    )
