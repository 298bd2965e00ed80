"""Explains each wait in a handshake that the path alone does not: loss, pacing or a slow peer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from warp.stun import Attribute, Class
from warp.trace.facts import Facts
from warp.trace.flights import BURST, SeenFlight, Stage
from warp.trace.ice import Check, kind_of
from warp.trace.packets import SeenPacket
from warp.trace.timing import exchanges

Why = Literal["loss", "ignored", "unready", "pacing", "reordering", "slow"]

_SLOW = 0.1
"""No healthy host takes this long over a flight."""
_COINCIDENCE = 0.003


@dataclass(frozen=True, slots=True)
class Wait:
    """`flight` was not whole (`within`), or else not answered, from `start` to `end`."""

    flight: SeenFlight
    why: Why
    start: float
    end: float
    packets: list[SeenPacket]
    within: bool = False

    @property
    def cost(self) -> float:
        return self.end - self.start


def find_waits(facts: Facts) -> list[Wait]:
    """Also marks the packets that were evidently lost."""
    if facts.joined_late:
        return []
    waits = [_within(facts, flight) for flight in facts.flights.values()]
    waits += [_between(facts, flight, answer) for flight, answer in exchanges(facts.flights)]
    waits.append(_before_hello(facts))
    return sorted(filter(None, waits), key=lambda wait: wait.start)


def early_retransmissions(facts: Facts) -> Iterator[tuple[SeenFlight, list[SeenPacket]]]:
    """Those made before any answer could have been back."""
    for flight, answer in exchanges(facts.flights):
        delay = facts.timing.delay(answer.side)
        if delay is not None and answer.start <= flight.end + delay + facts.timing.slack:
            early = [packet for packet in flight.retransmissions if packet.time < answer.start]
            if early and facts.timing.near(flight.side):
                yield flight, early


def unanswered(facts: Facts, side: int) -> list[Check]:
    """Its checks that got no response though a later one on the same pair did."""
    answered: set[object] = set()
    found = []
    for check in reversed(facts.ice.checks[side]):
        if check.responses:
            answered.add(check.request.pair)
        elif check.request.pair in answered:
            found.append(check)
    return found[::-1]


def _within(facts: Facts, flight: SeenFlight) -> Wait | None:
    start, end, last = flight.start, flight.end, flight.firsts[-1]
    if end - start <= facts.timing.slack:
        return None
    resent = [packet for packet in flight.resent if packet.time < end + BURST]
    # SPED spreads a flight out by design: a timer that fires after its last part explains nothing.
    causes = [packet for packet in resent if packet.time <= end or not flight.firsts[0].embedded]
    timer = any(packet.repeat == "retransmission" for packet in causes)
    long = end - start >= max(_SLOW, 0.9 * (facts.timing.rtt or 0))
    why: Why
    if facts.sped and flight.cut:  # A snaplen hides which datagrams are repeats.
        why = "pacing"
    elif facts.timing.near(flight.side):  # The capture has all that it sent.
        why = "loss" if timer and not last.embedded else "pacing" if facts.sped else "slow"
    elif facts.sped:
        skipped = flight.overtaken or any(packet.time < end for packet in resent)
        if any(p.surplus and p.dtls == last.dtls and p.time < end for p in facts.handshake.packets):
            skipped = False  # The part did come, in a second response that was dropped unread.
        why = "loss" if skipped or _skips_numbers(facts, flight) else "pacing"
    elif timer or _skips_numbers(facts, flight) or (long and (flight.overtaken or flight.opaque)):
        why = "loss"
    else:
        why = "reordering" if flight.overtaken or flight.opaque else "slow"
    return Wait(flight, why, start, end, [*flight.firsts, *resent], within=True)


def _between(facts: Facts, flight: SeenFlight, answer: SeenFlight) -> Wait | None:
    timing = facts.timing
    delay = timing.delay(answer.side)
    resent = [packet for packet in flight.resent if flight.end < packet.time < answer.start]
    timer = [packet for packet in resent if packet.repeat == "retransmission"]
    if delay is None:
        return None
    due, end = flight.end + delay, answer.start
    ack = answer.stage is Stage.LAST and facts.handshake.version == "1.3"
    if ack and (proof := facts.association.first_reply(answer.side)):
        end = min(end, proof.time)  # The Finished had arrived, and nothing waits for its ACK.
    if end - due <= timing.slack:
        return None
    why = _why_late(facts, flight, answer, resent, delay)
    if why == "loss" and not facts.sped and timer and not timing.near(answer.side):
        # That the peer sent its own last flight again shows that it was this one that it lacked.
        previous = [other for other in facts.flights.values() if other.stage < flight.stage][-1:]
        if len(flight.firsts) == 1 and any(other.retransmissions for other in previous):
            flight.firsts[0].lost = True
    return Wait(flight, why, due, end, [*flight.firsts, *resent, answer.firsts[0]])


def _why_late(
    facts: Facts, flight: SeenFlight, answer: SeenFlight, resent: list[SeenPacket], delay: float
) -> Why:
    timing = facts.timing
    timer = [packet for packet in resent if packet.repeat == "retransmission"]
    if _awaited_check(facts, answer, delay):
        return "unready"
    if timing.near(answer.side):  # The flight did arrive, and no answer left.
        prompted = timer and answer.start - timer[-1].time <= delay + timing.slack
        if not prompted or facts.sped:
            return "slow"
        return "ignored" if _before_own_check(facts, flight) else "loss"
    use = facts.first_use(answer.side)
    overtaken = answer.stage is Stage.CLIENT and use and use.time < answer.start - timing.slack
    if overtaken or _skips_numbers(facts, answer):
        return "loss"
    if not facts.sped:
        if timer and answer.stage is not Stage.RETRY and _plain_numbers(answer.firsts):
            # The answer's numbers show no loss of its own, so it must follow a retransmission.
            timer = [packet for packet in timer if answer.start - packet.time >= 0.75 * delay]
        late = answer.start - flight.end - delay >= max(_SLOW, timing.rtt or 0)
        return "loss" if timer or (late and answer.stage is Stage.LAST) else "slow"
    if _acknowledged_early(facts, flight, answer):
        return "slow"
    carriers = [
        check.request
        for check in unanswered(facts, flight.side)
        if check.request.embedded and flight.start <= check.request.time < answer.start - delay
    ]
    prompted_by = [p for p in resent if abs(answer.start - delay - p.time) <= _COINCIDENCE]
    late = answer.start - flight.end - delay > _SLOW + timing.jitter
    return "loss" if carriers or prompted_by or (late and resent) else "slow"


def _before_hello(facts: Facts) -> Wait | None:
    """A hello that was lost before the capture point shows only in its record numbers."""
    hello = facts.flights.get(Stage.HELLO)
    if not hello or facts.timing.near(hello.side) or not _skips_numbers(facts, hello):
        return None
    valid, delay = facts.ice.valid(hello.side), facts.timing.delay(hello.side)
    if valid and delay is not None:
        due = valid.time + delay
    elif responses := facts.ice.successes[hello.side]:  # A lite agent starts as it first answers.
        due = responses[0].time
    else:
        return None
    late = hello.start > due + facts.timing.slack
    return Wait(hello, "loss", due, hello.start, hello.firsts, within=True) if late else None


def _skips_numbers(facts: Facts, flight: SeenFlight) -> bool:
    """Whether its plaintext records have higher numbers than what came before accounts for."""
    if Stage.RETRY in facts.flights and flight.side != facts.handshake.client:
        return False  # A stateless server copies the client's numbers (RFC 6347 §4.2.1).
    own = [packet for packet in facts.handshake.packets if packet.side == flight.side]
    if facts.joined_late or any(packet.cut for packet in own):
        return False
    seen = _plain_numbers(own)
    top = max(_plain_numbers(flight.firsts), default=0)
    earlier = [other for other in facts.flights.values() if other.side == flight.side]
    bottom = max(
        (
            max(_plain_numbers(other.packets), default=-1)
            for other in earlier
            if other.stage < flight.stage
        ),
        default=-1,
    )
    return sum(bottom < number < top for number in seen) < top - bottom - 1


def _plain_numbers(packets: list[SeenPacket]) -> set[int]:
    return {r.raw.sequence or 0 for packet in packets for r in packet.records if not r.protected}


def _before_own_check(facts: Facts, flight: SeenFlight) -> bool:
    """Whether it reached its receiver before any of the receiver's own checks had succeeded."""
    valid = facts.ice.valid(1 - flight.side)
    return flight.start <= valid.time if valid else bool(facts.ice.checks[1 - flight.side])


def _awaited_check(facts: Facts, answer: SeenFlight, delay: float) -> bool:
    """Whether its sender had no valid pair, for want of responses, until just before it left."""
    valid = facts.ice.valid(answer.side)
    if valid is None or abs(answer.start - delay - valid.time) > _COINCIDENCE:
        return False
    return any(check.request.time < valid.time for check in unanswered(facts, answer.side))


def missed_checks(facts: Facts) -> tuple[list[SeenPacket], float] | None:
    """The unanswered checks that kept the hello waiting, and when the answered one left.

    A hello waits for its sender's first response; that of a lite agent, for its first check. One
    that rode those checks did not wait, and their loss is the handshake's.
    """
    hello, ice = facts.flights.get(Stage.HELLO), facts.ice
    if hello is None or facts.joined_late:
        return None
    if facts.sped and kind_of(hello.firsts[0]) is Class.REQUEST:
        return None
    own = bool(ice.checks[hello.side]) and not (facts.sped and hello.firsts[0].embedded)
    side = hello.side if own else 1 - hello.side
    valid, delay = ice.valid(side), facts.timing.delay(1 - side)
    if valid is None or delay is None:
        return None
    sent = min(valid.time - delay, hello.start)
    checks = [check for check in ice.checks[side] if check.request.pair == valid.pair]
    tries = [
        request
        for check in checks
        if not check.responses or (check.success and len(check.responses) < len(check.requests))
        for request in check.requests
    ]
    missed = [request for request in tries if request.time < sent - facts.timing.slack]
    answered = any(
        c.success and c.success is not valid and c.request.time < sent - facts.timing.slack
        for c in checks
    )
    return (missed, sent) if missed and not answered else None


def _acknowledged_early(facts: Facts, flight: SeenFlight, answer: SeenFlight) -> bool:
    """Whether SPED acknowledged a whole hello, time and again, with no answer to send."""
    if flight.stage not in (Stage.HELLO, Stage.SECOND_HELLO):
        return False
    checksums = [packet.checksum for packet in flight.firsts]
    empty_handed = [
        packet
        for packet in facts.ice.messages[answer.side]
        if packet.stun and packet.time < answer.start
        if (acks := packet.stun.message.attributes.get(Attribute.DTLS_IN_STUN_ACK))
        and all(checksum in acks for checksum in checksums)
    ]
    return len(empty_handed) >= 2 and empty_handed[-1].time - empty_handed[0].time > BURST
