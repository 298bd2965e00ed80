"""Measures the path from wherever the capture was taken.

A side's delay is the time from a packet to it until its answer, both seen at the capture point.
The two delays add up to the RTT, whether that point is at either end or in between. Every sample
also holds some waiting, so the smallest is the best.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from warp.trace.flights import Flight, Stage
from warp.trace.ice import SIDES, Ice

_SLACK = 0.02
"""What a busy host may add to an answer."""
_REMOTE = 0.005
"""A side that takes this long to answer a check is not on the capturing host."""
_JITTER_SAMPLES = 12


@dataclass(frozen=True, slots=True)
class Timing:
    delays: tuple[float | None, float | None]
    jitter: float

    @property
    def rtt(self) -> float | None:
        known = [delay for delay in self.delays if delay is not None]
        return sum(known) if len(known) == 2 or sum(known) >= _REMOTE else None

    @property
    def slack(self) -> float:
        """A wait that is longer than expected by less than this needs no explanation."""
        return _SLACK + self.jitter

    def delay(self, side: int) -> float | None:
        """Also for a side that answered nothing, if the other is far."""
        delay = self.delays[side]
        return 0.0 if delay is None and self.rtt is not None else delay

    def near(self, side: int) -> bool:
        """Whether what the capture shows is what this side sent and received."""
        own, rtt = self.delay(side), self.rtt
        return own is not None and rtt is not None and rtt >= 2 * _REMOTE and own <= rtt / 8


def measure(ice: Ice, flights: dict[Stage, Flight], pair: object) -> Timing:
    """`pair` carried the call: other pairs may take other paths."""
    delays: list[float | None] = []
    jitter = 0.0
    for side in SIDES:
        checks = ice.delays(side, pair) or ice.delays(side)
        delays.append(min([*checks, *_flight_delays(flights, side)], default=None))
        if early := sorted(checks[:_JITTER_SAMPLES]):
            jitter += early[len(early) * 3 // 4] - early[0]
    return Timing((delays[0], delays[1]), jitter)


def exchanges(flights: dict[Stage, Flight]) -> Iterator[tuple[Flight, Flight]]:
    """Each flight with the one that answered it."""
    for flight, answer in itertools.pairwise(flights.values()):
        skipped_retry = (flight.stage, answer.stage) == (Stage.HELLO, Stage.SERVER)
        if answer.stage == flight.stage + 1 or skipped_retry:
            yield flight, answer


def _flight_delays(flights: dict[Stage, Flight], side: int) -> Iterator[float]:
    for flight, answer in exchanges(flights):
        resent = any(packet.time < answer.start for packet in flight.retransmissions)
        clear = not resent and not flight.broken and not flight.cut
        if answer.side == side and clear and answer.start >= flight.end:
            yield answer.start - flight.end
