"""The timer of a control chunk that is sent until it is answered."""

import math

from warp.rtt import RttEstimator

MAX_TIMEOUT = 10.0
"""RTO.Max. RFC 9260's minute would outlast ICE consent."""


def backed_off(timeout: float, doublings: int) -> float:
    """RFC 9260 §6.3.3 E2."""
    return min(timeout * (1 << min(doublings, 16)), max(timeout, MAX_TIMEOUT))


class Retry:
    """The clock runs from when the chunk is polled, not from when it became due."""

    __slots__ = ("attempts", "deadline", "due", "since")

    def __init__(self) -> None:
        self.stop()

    def stop(self) -> None:
        self.due = False
        self.attempts = 0
        self.deadline = self.since = math.inf

    def start(self) -> None:
        self.stop()
        self.due = True

    def sent(self, now: float, rtt: RttEstimator) -> None:
        self.due = False
        self.since = min(self.since, now)
        # One loss is no sign of congestion, so the back-off begins with the second.
        self.deadline = now + backed_off(rtt.timeout, max(0, self.attempts - 1))
        self.attempts += 1

    def expire(self, now: float, patience: float) -> bool:
        """Make the chunk due if its time has come. Returns whether to give up instead."""
        if now < self.deadline:
            return False
        self.due, self.deadline = True, math.inf
        return now - self.since >= patience
