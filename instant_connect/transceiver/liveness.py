"""Tells live audio that a stall has delayed from a reply that was sent ahead. Sans-IO.

Both leave a queue. A reply's drains by itself. A live source refills its queue as fast as it is
played, so the stall's delay would stay for the rest of the call.

A frame's *offset* is its time of arrival less the length of all the audio before it. A source is
*steady* while its offset stays the same, and live once it has been steady with a short queue. That
gives its usual delay, and its clock. If it is later steady with a longer queue, and not ahead of
that clock, the difference is time that was lost and not audio that came early, and can be skipped.
"""

import math

WINDOW = 0.5
MAX_LIVE_DELAY = 0.2
"""A source that usually waits longer, or arrives more unevenly, is sending ahead on purpose."""
SLACK = 0.05
"""Less than this above the usual delay is left alone."""

_STEADY = 0.01
"""How far the least offset may move from one window to the next."""
_AHEAD = 0.02
_DRIFT = 0.001
"""How much faster than ours a source's clock may run, and still be the same clock."""


class Liveness:
    __slots__ = ("_clock", "_least", "_length", "_most", "_previous", "_review_at", "_usual")

    def __init__(self) -> None:
        self._length = 0.0
        self._least, self._most = math.inf, -math.inf
        """The offsets in this window."""
        self._previous = -math.inf
        self._review_at = -math.inf
        self._usual: float | None = None
        self._clock = -math.inf

    def declare(self, since: float) -> None:
        """Take the backend's word that it is live, and began no earlier than `since`."""
        self._usual, self._clock = 0.0, since

    def arrived(self, now: float, length: float) -> bool:
        """Returns whether it is time for a `review`."""
        offset = now - self._length
        self._length += length
        if offset < self._least:
            self._least = offset
        if offset > self._most:
            self._most = offset
        return now >= self._review_at

    def review(self, now: float, ends: float) -> tuple[float, float] | None:
        """For a live source, how long its frames wait, and how much of that to skip. `ends` is
        when all that has arrived will have been played."""
        least, most, previous = self._least, self._most, self._previous
        self._least, self._most, self._previous = math.inf, -math.inf, least
        self._review_at = now + WINDOW
        played_at = ends - self._length
        # The latest frame of the window waited this long, so no jitter needs that part.
        delay = max(0.0, played_at - most)
        if least < self._clock - _AHEAD:
            self._usual = None
        if abs(least - previous) > _STEADY or most - least > MAX_LIVE_DELAY:
            return None if self._usual is None else (delay, 0.0)
        if self._usual is None:
            if played_at - least > MAX_LIVE_DELAY:
                return None
            self._usual, self._clock = math.inf, least
        self._clock = max(least, self._clock - _DRIFT * WINDOW)
        # By the earliest frame, or one late frame would make a backend's lead seem an excess.
        self._usual = min(self._usual, played_at - least)
        excess = delay - self._usual
        return delay, excess if excess > SLACK else 0.0
