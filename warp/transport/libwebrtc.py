"""Works round libwebrtc's withheld Finished.

libwebrtc takes early data to mean that its Finished has arrived, and forgets it even if it has not
yet sent it. So early data waits a moment after a response, and a check goes ahead of it. A path can
close the gap, but it keeps the order, and libwebrtc answers the check at once, with its Finished.
"""

from warp.stun import Attribute, Message

_MAX_CHECKS = 4
"""Checks that go ahead of early data. A lite agent would forget the first for a fifth."""


class Gap:
    """The pause between a response to libwebrtc and the data after it."""

    __slots__ = ("_checks", "_length", "_needed", "ends")

    def __init__(self, length: float) -> None:
        self.ends: float | None = None
        """When data may follow; None outside a gap."""
        self._length = length
        self._needed = False
        self._checks = 0

    @property
    def wants_check(self) -> bool:
        return self.ends is not None and self._checks < _MAX_CHECKS

    def on_request(self, request: Message) -> None:
        self._needed |= Attribute.GOOG_NETWORK_INFO in request.attributes

    def on_check_sent(self) -> None:
        self._checks += 1

    def open(self, now: float) -> None:
        """A response is leaving for a peer that has not finished."""
        if self._needed:
            self.ends = now + self._length

    def holds(self, now: float) -> bool:
        """Whether data must still wait."""
        if self.ends is not None and now >= self.ends:
            self.ends = None
        return self.ends is not None
