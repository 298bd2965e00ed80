"""Works round libwebrtc's withheld Finished.

libwebrtc takes early data to mean that its Finished has arrived, and forgets it even if it has not
yet sent it. So early data waits a moment after a response, and a check goes ahead of it. A path can
close the gap, but it keeps the order, and libwebrtc answers the check at once, with its Finished.

Once it has early data, nothing but its own timer makes it send a lost Finished again: it ignores a
partial ACK and a repeated flight. So the check goes more than once, and each answer is a copy.
"""

from warp.stun import Attribute, Message

_COPIES, _COPIES_AFTER_LOSS = 3, 6
"""Of the check in each gap. Each costs a few hundred bytes, and a lost Finished two round trips."""


class EarlyDataGap:
    """The pause between a response to libwebrtc and the data after it."""

    __slots__ = ("_length", "_needed", "copies", "ends", "wants_check")

    def __init__(self, length: float) -> None:
        self.ends: float | None = None
        """When data may follow; None outside a gap."""
        self._length = length
        self._needed = False
        self.wants_check = False
        self.copies: list[bytes] = []
        """Of the check that has left."""

    def on_request(self, request: Message) -> None:
        self._needed |= Attribute.GOOG_NETWORK_INFO in request.attributes

    def on_check(self, check: bytes, loss_seen: bool) -> None:
        self.wants_check = False
        self.copies = [check] * ((_COPIES_AFTER_LOSS if loss_seen else _COPIES) - 1)

    def open(self, now: float) -> None:
        """A response or a flight is leaving for a peer that has not finished."""
        if self._needed:
            self.ends = now + self._length

    def ask_check(self) -> None:
        """The peer's answer to a check would now carry a flight that may otherwise be lost."""
        self.wants_check = self._needed and self._length > 0

    def holds(self, now: float) -> bool:
        """Whether data must still wait."""
        if self.ends is not None and now >= self.ends:
            self.ends = None
        return self.ends is not None
