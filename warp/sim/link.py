"""What the path between two hosts does to datagrams."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from warp.wire import Datagram


@dataclass(frozen=True, kw_only=True, slots=True)
class Link:
    """Times are in seconds. Fractions apply to each datagram, in each direction."""

    rtt: float = 0.2
    loss: float = 0.0
    burst: float | None = None
    """The mean length of a run of losses; None makes them independent."""
    jitter: float = 0.0
    """Each datagram takes up to this much longer, in order."""
    reorder: float = 0.0
    """The fraction that is held back by up to half the RTT, and so overtaken."""
    duplicate: float = 0.0
    mtu: int | None = None
    """The largest IP packet. Larger ones vanish."""
    drop: Callable[[int, Datagram], bool] | None = None
    """Scripted losses: gets each datagram and its number, counted from 0 over all senders."""

    def __post_init__(self) -> None:
        if not (self.rtt >= 0 and self.jitter >= 0):
            raise ValueError("rtt and jitter must not be negative")
        if not all(0 <= share <= 1 for share in (self.loss, self.reorder, self.duplicate)):
            raise ValueError("loss, reorder and duplicate are fractions from 0 to 1")
        if self.burst is not None and not self.burst >= 1:
            raise ValueError("burst is a number of datagrams, at least 1")


class Direction:
    """One sender's use of a link: its own random numbers, so that the other's do not shift them."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._losing = False
        self._latest = 0.0

    def carry(self, link: Link, number: int, datagram: Datagram) -> tuple[str | None, list[float]]:
        """Why the datagram is lost, or else when its copies arrive."""
        headers = 48 if ":" in datagram.source[0] else 28
        if link.drop and link.drop(number, datagram):
            return "script", []
        if link.mtu and len(datagram.payload) + headers > link.mtu:
            return "mtu", []
        if link.loss and self._loses(link):
            return "loss", []
        copies = 2 if link.duplicate and self._random.random() < link.duplicate else 1
        return None, [self._arrival(link, datagram.time) for _ in range(copies)]

    def _loses(self, link: Link) -> bool:
        chance = link.loss
        if link.burst and link.loss < 1:  # Gilbert's two-state model, with the same mean loss.
            recover = 1 / link.burst
            chance = 1 - recover if self._losing else recover * link.loss / (1 - link.loss)
        self._losing = self._random.random() < chance
        return self._losing

    def _arrival(self, link: Link, sent: float) -> float:
        time = sent + link.rtt / 2
        if link.jitter:
            time = self._latest = max(self._latest, time + self._random.uniform(0, link.jitter))
        if link.reorder and self._random.random() < link.reorder:
            time += self._random.uniform(0, link.rtt / 2)
        return time
