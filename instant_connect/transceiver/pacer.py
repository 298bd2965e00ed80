"""Sends each call's audio at the pace at which it is heard, however it arrives. Sans-IO.

A frame is due when the one before it has ended, or on arrival if the call was silent by then.
Each backend fills a `Source`, and a call plays its sources one after the other, so a handover
falls between two frames.
"""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from instant_connect.transceiver.protocol import Frame, Mark

MAX_QUEUED = 1500
"""Frames and marks in a source: 30 s of 20 ms frames."""
MAX_CATCH_UP = 0.1
"""Up to this late, frames are sent back to back to regain the schedule. Past it the schedule
moves, since a longer burst would only overflow the client's jitter buffer."""
OVERDUE = 0.004
"""This late, frames go ahead of waiting input. Until then they gather, as a batch costs less."""
LATENESS_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, math.inf)

_CLOCK_RATE = 48_000


@dataclass(slots=True, eq=False)
class Source:
    on_mark: Callable[[str], object]
    on_room: Callable[[], object]
    """Called when a full queue has room again."""
    queue: deque[Frame | Mark] = field(default_factory=deque)
    ended: bool = False


class Pacer:
    """One schedule for all calls. `set_timer(when)` asks for `run` then, in place of any earlier
    request."""

    def __init__(self, clock: Callable[[], float], set_timer: Callable[[float], object]) -> None:
        self.clock = clock
        self.lateness = [0] * len(LATENESS_BUCKETS)
        """How many frames fell in each bucket."""
        self.total_lateness = 0.0
        self._set_timer = set_timer
        self._timer = math.inf
        self._heap: list[tuple[float, int, Player]] = []
        self._order = itertools.count()

    def run(self) -> None:
        heap, now = self._heap, self.clock()
        self._timer = -math.inf
        try:
            while heap and heap[0][0] <= now:
                heapq.heappop(heap)[2].play(now)
        finally:
            self._timer = heap[0][0] if heap else math.inf
            if heap:
                self._set_timer(self._timer)

    def hurry(self) -> None:
        """Call it between pieces of other work, of which a busy loop does many before a timer."""
        if -math.inf < self._timer < self.clock() - OVERDUE:  # It is -inf during a run.
            self.run()

    def schedule(self, player: "Player", due: float) -> None:
        heapq.heappush(self._heap, (due, next(self._order), player))
        if due < self._timer:
            self._timer = due
            self._set_timer(due)

    def count(self, lateness: float) -> None:
        self.lateness[bisect.bisect_left(LATENESS_BUCKETS, lateness)] += 1
        self.total_lateness += lateness


class Player:
    """One call's output. `send` returns False for a frame that may not leave yet."""

    __slots__ = ("_due", "_pacer", "_scheduled", "_send", "sources")

    def __init__(self, pacer: Pacer, send: Callable[[Frame], bool]) -> None:
        self.sources: deque[Source] = deque()
        self._pacer = pacer
        self._send = send
        self._due = -math.inf
        self._scheduled = False

    @property
    def idle(self) -> bool:
        return not any(source.queue for source in self.sources)

    def wake(self) -> None:
        """Say that a source has grown or ended, or that `send` may now succeed."""
        if not self._scheduled:
            now = self._pacer.clock()
            self._due = max(self._due, now)
            self.play(now)
        self._pacer.hurry()

    def play(self, now: float) -> None:
        self._scheduled = False
        while self.sources:
            source = self.sources[0]
            if not source.queue:
                if not source.ended:
                    return
                self.sources.popleft()
            elif self._due > now:
                self._scheduled = True
                self._pacer.schedule(self, self._due)
                return
            elif not self._play_first(source, now):
                return

    def _play_first(self, source: Source, now: float) -> bool:
        item = source.queue[0]
        if isinstance(item, Mark):
            source.on_mark(item.name)
        elif self._send(item):
            lateness = self._pacer.clock() - self._due
            self._pacer.count(lateness)
            self._due = (now if lateness > MAX_CATCH_UP else self._due) + item.samples / _CLOCK_RATE
        else:
            return False
        source.queue.popleft()
        if len(source.queue) == MAX_QUEUED - 1:
            source.on_room()
        return True
