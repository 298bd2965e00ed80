"""Spare copies of a call's first small messages, once the path has been seen to lose packets.

Nothing follows a lone message that could reveal its loss, so it waits for a timeout, and at the
start of a call a person waits with it. Copies a twelfth of a round trip apart cost a few hundred
bytes. A path that loses nothing gets none, and each association has only so many.
"""

import math

_EACH = 4
_SPACING = 1 / 12
"""Round trips between two copies."""
_LEAST_RTT = 0.04
"""On a shorter path the timeout is soon enough."""


class Spares:
    __slots__ = ("_copies", "_next", "_overdue", "left", "lossy")

    def __init__(self, budget: int) -> None:
        self.left = budget
        self.lossy = False
        self._overdue = False
        self._copies = 0
        self._next = math.inf

    def sooner(self, deadline: float) -> float:
        """The time of the next copy, or `deadline` if that comes first."""
        return self._next if self._next < deadline and (self.lossy or self._overdue) else deadline

    def on_sent(self, now: float, rtt: float, *, overdue: bool = False) -> None:
        """Data has left, and all that is in flight would fit a small packet. If its SACK is
        `overdue` by the first copy's time, no other sign of loss is needed."""
        self._copies, self._overdue = _EACH, overdue
        self._next = now + rtt * _SPACING if self.left and rtt >= _LEAST_RTT else math.inf

    def spend(self, now: float, rtt: float) -> None:
        self.left -= 1
        self._copies -= 1
        self._next = now + rtt * _SPACING if self.left and self._copies else math.inf

    def cancel(self) -> None:
        self._next = math.inf
