"""Repeats of a flight and of the first data, in rounds at the pace of checks.

So a lost datagram costs one check interval and not a round trip. Repeats are the same bytes, which
DTLS's replay window drops. The rounds run out, and then the DTLS and SCTP timers take over.
"""

from warp.config import Config

_CHECK_SLACK = 1.1
"""A round waits a little longer than the peer's next check would take to ask for it."""


class Repeats:
    """When the next round is, and the data that it holds. The carrier has the flight."""

    __slots__ = ("_config", "_room", "_rounds", "data", "due", "queue")

    def __init__(self, config: Config) -> None:
        self.due: float | None = None
        """The time of the next round, if one is planned."""
        self.data: list[bytes] = []
        """The first records, up to one MTU of them."""
        self.queue: list[bytes] = []
        """Those that this round has yet to send."""
        self._config = config
        self._room = 0
        self._rounds = 0

    def start(self) -> None:
        self._room = self._config.mtu
        self.renew()

    def renew(self) -> None:
        """The handshake moved on, so the path is alive and worth more rounds."""
        self._rounds = self._config.repeats

    def keep(self, record: bytes) -> bool:
        """Returns whether `record` is among the first, and so will be repeated."""
        if len(record) > self._room:
            self._room = 0
            return False
        self._room -= len(record)
        self.data.append(record)
        return True

    def on_sent(self, now: float) -> None:
        """Something that can be repeated has left."""
        if self._rounds > 0 and self.due is None:
            self.due = now + self._config.ice.check_interval

    def on_response(self, now: float) -> None:
        """A response has carried the flight, as the next one will if the peer checks again."""
        if self._rounds > 0:
            self.due = now + self._config.ice.check_interval * _CHECK_SLACK

    def take_round(self) -> bool:
        """Returns whether it was the last."""
        self.due = None
        self._rounds -= 1
        return self._rounds <= 0

    def release_data(self) -> None:
        """Keep no data for later rounds."""
        self._room = 0
        self.data = []

    def stop(self) -> None:
        self.release_data()
        self.queue = []
        self._rounds = 0
        self.due = None
