"""The congestion window, in bytes of DATA chunks: RFC 9260 §7.2, or CUBIC (RFC 9438)."""

import math

from warp.sctp.config import SctpConfig

_FLOOR = 4
"""Packets. Only a timeout takes the window below this."""
_BETA = {"cubic": 0.7, "reno": 0.5}
_C = 0.4


class Congestion:
    __slots__ = (
        "_before",
        "_beta",
        "_cubic",
        "_elapsed",
        "_initial",
        "_packet",
        "_peak",
        "_prior",
        "_recover",
        "_reno",
        "_rise",
        "threshold",
        "window",
    )

    def __init__(self, config: SctpConfig, packet: int) -> None:
        self._cubic = config.congestion == "cubic"
        self._beta = _BETA[config.congestion]
        self._packet = packet
        self._initial = config.initial_window * packet
        self.start(0)

    def start(self, latest: int) -> None:
        """Know nothing of the path. The packets up to `latest` took another."""
        self.window = float(self._initial)
        self.threshold = math.inf
        self._recover = latest
        """Losses up to this packet belong to the last reduction."""
        self._peak = self._prior = self._reno = self._rise = self._elapsed = 0.0
        """RFC 9438's W_max, cwnd_prior, W_est, K and t."""
        self._before: tuple[float, ...] | None = None
        """The state before the reductions that silence alone has caused."""

    def on_ack(self, size: int, flight: int, newest: int, rtt: float) -> None:
        """`size` bytes of `flight` have arrived, the latest in the packet numbered `newest`."""
        if newest <= self._recover:
            return
        if self.window < self.threshold:
            # Bytes count rather than SACKs, as a receiver that reads in batches sends few.
            if 2 * flight > self.window:
                self.window = min(self.window + size, self.threshold)
        elif flight + self._packet > self.window:
            self._avoid(size / self.window, rtt)

    def on_loss(self, lost: int, latest: int) -> bool:
        """Shrink the window, once for all the packets up to `latest`. Returns whether it did."""
        if lost <= self._recover:
            return False
        self._reduce(latest)
        self.window = min(self.window, self.threshold)
        return True

    def on_silence(self) -> None:
        """A first timeout, which may prove to be no more than a longer round trip."""
        self._before = (self.window, self.threshold, self._peak, self._prior, self._reno)

    def on_gap(self) -> None:
        """The peer has reported a loss, so no reduction will be taken back."""
        self._before = None

    def undo(self) -> None:
        """Nothing was lost. The window returns without a burst (RFC 4015 §4)."""
        if self._before:
            window, self.threshold, self._peak, self._prior, self._reno = self._before
            self.window = max(self.window, min(window, self._initial))
            self.threshold = max(self.threshold, window)
            self._elapsed = 0.0
            self._rise = math.cbrt(max(self._peak - self._reno, 0) / self._packet / _C)

    def on_timeout(self, latest: int) -> None:
        if self.window > self._packet:
            self._reduce(latest)
            self.window = self._packet
            self._peak, self._rise = self.threshold, 0.0

    def on_idle(self, timeouts: int) -> None:
        """An unused window halves with each RTO (§7.2.1)."""
        self.window = min(self.window, max(self.window * 0.5**timeouts, _FLOOR * self._packet))
        self._reno = min(self._reno, max(self.window, self.threshold))

    def _avoid(self, rounds: float, rtt: float) -> None:
        """Time is counted in acknowledged windows, so it stands still while they are not full."""
        # So many packets a round trip are as fast as Reno, whatever the reduction (RFC 9438 §4.3).
        alpha = 3 * (1 - self._beta) / (1 + self._beta) if self._reno < self._prior else 1
        self._reno += rounds * self._packet * alpha
        if self._cubic:
            self._elapsed += rounds * rtt
            target = self._peak + _C * self._packet * (self._elapsed + rtt - self._rise) ** 3
            self.window += min(max(target - self.window, 0), self.window / 2) * min(rounds, 1)
        self.window = max(self.window, self._reno)

    def _reduce(self, latest: int) -> None:
        window = self._prior = self.window
        # A flow whose peaks fall makes room for a newcomer (RFC 9438 §4.7).
        self._peak = window * (1 + self._beta) / 2 if window < self._peak else window
        self._reno = self.threshold = max(window * self._beta, _FLOOR * self._packet)
        self._rise = math.cbrt(max(self._peak - self.threshold, 0) / self._packet / _C)
        self._elapsed = 0.0
        self._recover = latest
