"""Decides when each frame of an audio stream leaves. Every paced sender uses this schedule.

A frame is due when the one before it has ended. The schedule advances by the frames' lengths and
not by the clock, so late timers do not add up. It moves in two cases only: after a pause, which
must not earn a burst, and after a stall that is too long to make up for.

The pacer is sans-IO. It holds no frames, and needs neither NumPy nor PyAV.
"""

import math

MAX_CATCH_UP = 0.1
"""Frames that are at most this many seconds late are sent back to back. A longer burst would only
lengthen the peer's jitter buffer."""


class Pacer:
    """Send frames while `due` is not in the future, and call `advance` after each one."""

    __slots__ = ("due",)

    def __init__(self) -> None:
        self.due = -math.inf
        """When the next frame should leave."""

    def resume(self, now: float) -> None:
        """End a pause, in which there was no frame to send or the track refused it."""
        if self.due < now:
            self.due = now

    def is_stalled(self, now: float) -> bool:
        """Whether the next frame is so late that the schedule will restart from it."""
        return now - self.due > MAX_CATCH_UP

    def advance(self, seconds: float, now: float) -> None:
        """Account for a frame of this length, which was sent at `now`."""
        self.due = (now if self.is_stalled(now) else self.due) + seconds
