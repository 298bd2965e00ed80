"""The congestion window (RFC 9260 §7.2), in bytes of DATA chunks."""

import math

_FLOOR = 4
"""Packets. Only a timeout takes the window below this."""


class Congestion:
    __slots__ = ("_acked", "_packet", "_recover", "threshold", "window")

    def __init__(self, packet: int, initial: int) -> None:
        self._packet = packet
        self._acked = 0
        self._recover = 0
        self.window = initial * packet
        self.threshold = math.inf

    def on_ack(self, size: int, flight: int, newest: int) -> None:
        """`size` bytes of `flight` have arrived, the latest in the packet numbered `newest`."""
        if newest <= self._recover:
            return
        if self.window < self.threshold:
            # Bytes count rather than SACKs, as a receiver that reads in batches sends few.
            if 2 * flight > self.window:
                self.window = int(min(self.window + size, self.threshold))
        elif flight + self._packet > self.window:
            self._acked += size
            if self._acked >= self.window:
                self._acked -= self.window
                self.window += self._packet

    def on_loss(self, lost: int, latest: int) -> bool:
        """Halve the window, once for all the packets up to `latest`. Returns whether it did."""
        if lost <= self._recover:
            return False
        self._reduce(latest)
        self.window = min(self.window, int(self.threshold))
        return True

    def on_timeout(self, latest: int) -> None:
        if self.window > self._packet:
            self._reduce(latest)
            self.window = self._packet

    def on_idle(self, timeouts: int) -> None:
        """An unused window halves with each RTO (§7.2.1)."""
        self.window = min(self.window, max(self.window >> timeouts, _FLOOR * self._packet))

    def _reduce(self, latest: int) -> None:
        self.threshold = max(self.window // 2, _FLOOR * self._packet)
        self._acked = 0
        self._recover = latest
