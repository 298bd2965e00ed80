"""Repeats of a flight and of the first data, at the times that `Config.repeat_policy` gives.

So a lost datagram costs one check interval and not a round trip. A copy leaves in a check, in a
response, or bare in a round. Repeats are the same bytes, which DTLS's replay window drops. The
rounds run out, and then the DTLS and SCTP timers take over.
"""

import math

from warp.config import Config
from warp.ice import Pair
from warp.policy import Repeat

_CHECK_SLACK = 0.1
"""Of a check interval. A round waits this much longer for the check that may ask for it."""
_SAME_COPY = 0.5
"""Of a check interval. What leaves within it is one copy, and a check this early may carry one."""


class Repeats:
    """When the next copy may leave, and the data that it holds. The carrier has the flight."""

    __slots__ = (
        "_config",
        "_copies",
        "_planned",
        "_renewed",
        "_rounds",
        "data",
        "due",
        "queue",
        "room",
        "size",
    )

    def __init__(self, config: Config) -> None:
        self.due: float | None = None
        """The time of the next round, if one is planned."""
        self.data: list[bytes] = []
        """The first records, up to one MTU of them."""
        self.queue: list[bytes] = []
        """Those that this round has yet to send."""
        self.size = 0
        """Of the flight, as far as it is not acknowledged."""
        self._config = config
        self._copies: dict[Pair, tuple[int, float]] = {}
        """How many copies each path has had, and when the last began."""
        self._planned: tuple[Pair, float] | None = None
        """The next round's path, and its slack."""
        self._renewed = False
        self.room = 0
        """Bytes of data that may still be kept."""
        self._rounds = 0

    @property
    def repeated(self) -> bool:
        """Whether the flight has gone three times on one path."""
        return any(count >= 3 for count, _ in self._copies.values())

    def start(self) -> None:
        self.room = self._config.mtu if self._config.repeats else 0
        self.renew()

    def renew(self) -> None:
        """The handshake moved on, so the path is alive and worth more rounds."""
        self._rounds = self._config.repeats
        self._renewed = True

    def on_flight(self, size: int) -> None:
        """A flight is new, is resent by DTLS's timer or, with no size, has arrived."""
        self.size = size
        if self._renewed or not size:
            self._copies.clear()
        else:
            self._rounds = 0
        if size:
            self.due = self._planned = None
        self._renewed = False

    def keep(self, record: bytes) -> bool:
        """Returns whether `record` is among the first, and so will be repeated."""
        if len(record) > self.room:
            self.room = 0
            return False
        self.room -= len(record)
        self.data.append(record)
        return True

    def allows(self, pair: Pair, now: float) -> bool:
        """Whether a STUN message that leaves now may begin a copy."""
        if pair not in self._copies:
            return True
        leeway = _SAME_COPY * self._config.ice.check_interval
        return now >= max(self._next(pair) - leeway, self._copies[pair][1] + leeway)

    def on_sent(self, pair: Pair, now: float, *, in_response: bool = False) -> None:
        """Something that can be repeated has left."""
        interval = self._config.ice.check_interval
        count, began = self._copies.get(pair, (0, -math.inf))
        if now - began >= _SAME_COPY * interval:
            if len(self._copies) >= self._config.ice.max_pairs:
                self._copies.clear()
            self._copies[pair] = count + 1, now
        if pair.valid and self._rounds > 0 and (in_response or self._planned is None):
            self._planned = pair, _CHECK_SLACK * interval * in_response
        self.plan()

    def resume(self, pair: Pair) -> None:
        """The peer has spoken on `pair`. If the last round had no credit, try another."""
        if self._planned is None and self._rounds > 0 and pair.valid and pair in self._copies:
            self._planned = pair, 0.0
        self.plan()

    def plan(self) -> None:
        """Ask the policy again."""
        if self._planned and self._planned[0] in self._copies:
            due = self._next(self._planned[0]) + self._planned[1]
            self.due = None if due == math.inf else due

    def take_round(self) -> bool:
        """Returns whether it was the last."""
        self.due = self._planned = None
        self._rounds -= 1
        return self._rounds <= 0

    def release_data(self) -> None:
        """Keep no data for later rounds."""
        self.room = 0
        self.data = []

    def stop(self) -> None:
        self.release_data()
        self.queue = []
        self._rounds = 0
        self.due = self._planned = None

    def _next(self, pair: Pair) -> float:
        count, began = self._copies[pair]
        repeat = Repeat(
            copies=count,
            size=max(1, self.size + sum(map(len, self.data))),
            interval=self._config.ice.check_interval,
            rtt=None if pair.least_rtt == math.inf else pair.least_rtt + pair.queue,
            queue=pair.queue,
            loss_seen=pair.lossy,
        )
        wait = self._config.repeat_policy(repeat)
        return math.inf if wait is None else began + wait
