"""Decides how and when a transport's DTLS and SRTP datagrams leave: embedded, bare or again.

Without SPED a flight goes bare, once, and DTLS's timer resends it. With SPED:

- until a pair is valid, each check carries the flight;
- each response carries the flight's first datagram; the rest follows bare, then the first data;
- on a valid pair, the flight and the first data go again at the pace of checks, a few times.

So a lost datagram costs one check interval and not a round trip. Repeats are the same bytes,
which DTLS's replay window drops. A pair whose address is unproven pays for all of it in credit.

libwebrtc takes early data to mean that its Finished has arrived, and forgets it even if it has not
yet sent it. So early data waits a moment, and a check goes ahead of it. A path can close the gap,
but it keeps the order, and libwebrtc answers the check at once, with its Finished.
"""

import math
from collections import deque

from warp import dtls
from warp.config import Config
from warp.ice import Pair
from warp.sped import ACK, DATA, Sped
from warp.stun import Attribute, Class, Message

_MAX_QUEUED = 1024
"""Datagrams of data and media that may wait for a path or for credit; then the oldest go."""
_MAX_CONTROL = 8
_MAX_QUESTIONS = 4
"""Checks that go ahead of early data. A lite agent would forget the first for a fifth."""
_CHECK_SLACK = 1.1
"""A repeat waits a little longer than the peer's next check would take to ask for it."""


class Carrier:
    __slots__ = (
        "_bare",
        "_config",
        "_control",
        "_dtls",
        "_first_data",
        "_first_room",
        "_flight",
        "_guessable",
        "_held_until",
        "_last_word",
        "_libwebrtc",
        "_next_round",
        "_peer_embeds",
        "_questions",
        "_repeated",
        "_responded",
        "_rounds",
        "outbox",
        "sped",
    )

    def __init__(self, config: Config, connection: dtls.Connection, sped: Sped | None) -> None:
        self.sped = sped
        """None unless SPED is negotiated and the peer has not shown otherwise."""
        self.outbox: deque[bytes] = deque(maxlen=_MAX_QUEUED)
        """Protected data and media."""
        self._config = config
        self._dtls = connection
        self._flight: tuple[bytes, ...] = ()
        self._guessable = False
        self._last_word = False
        self._bare: list[bytes] = []
        self._control: list[bytes] = []
        self._first_data: list[bytes] = []
        self._first_room = config.mtu if sped else 0
        self._repeated: list[bytes] = []
        self._rounds = config.repeats
        self._next_round = math.inf
        self._held_until = -math.inf
        self._responded: tuple[Pair | None, float] = (None, -math.inf)
        self._peer_embeds = False
        self._libwebrtc = False
        self._questions = 0

    @property
    def idle(self) -> bool:
        """Whether nothing but `outbox` needs attention."""
        return (
            not (self._bare or self._control or self._repeated)
            and self._next_round == math.inf
            and self._held_until == -math.inf
        )

    @property
    def starved(self) -> bool:
        """After `poll_transmit` has given None: whether a lite agent should send a check, because
        a flight waits for credit or because early data is about to follow."""
        if self._bare:
            return True
        early = self._config.early_data and self._dtls.early_writable and not self._dtls.connected
        return early and self._held_until > -math.inf and self._questions < _MAX_QUESTIONS

    def collect(self, now: float) -> None:
        """Take what DTLS has to send."""
        while transmission := self._dtls.poll_transmit(now):
            if transmission.kind in ("flight", "final"):
                self._set_flight(transmission.datagrams)
                self._last_word = transmission.kind == "final"
            elif transmission.kind == "alert":
                self.outbox.extend(transmission.datagrams)
            else:
                self._control = [*self._control, *transmission.datagrams][-_MAX_CONTROL:]
        if self._flight and not self._last_word and not self._dtls.flight_pending:
            self._set_flight(())

    def send_data(self, datagram: bytes) -> bool:
        """Queue a DTLS record. Returns whether it will be repeated, as the first MTU of them is."""
        self.outbox.append(datagram)
        if len(datagram) > self._first_room:
            self._first_room = 0
            return False
        self._first_room -= len(datagram)
        self._first_data.append(datagram)
        return True

    def confirm_data(self) -> None:
        """The peer has acknowledged data, so there is no need to repeat any."""
        self._first_room = 0
        self._first_data = []
        self._repeated = []

    def stop(self, *, flush: bool) -> None:
        """Send nothing more but DTLS's alert and, with `flush`, the queued data before it."""
        self.confirm_data()
        self._set_flight(())
        self._rounds = 0
        self._next_round, self._held_until = math.inf, -math.inf
        if not flush:
            self.outbox.clear()

    def on_progress(self) -> None:
        """The handshake moved on, so the path is alive and worth more repeats."""
        self._rounds = self._config.repeats

    def on_stun(self, message: Message, pair: Pair) -> bytes | None:
        """Take an authentic message. Returns the DTLS datagram in it, if any."""
        if message.kind is Class.REQUEST:
            self._libwebrtc |= Attribute.GOOG_NETWORK_INFO in message.attributes
            self._peer_embeds = ACK in message.attributes or DATA in message.attributes
        if self.sped is None:
            # Firefox ignores a hello that comes before its own check has succeeded.
            if message.kind is Class.REQUEST and pair.requests == 1 and not self._last_word:
                self._bare = list(self._flight)
            return None
        unacknowledged = len(self.sped.pending)
        datagram = self.sped.incoming(message.attributes)
        if not self.sped.peer_supports:
            self.sped = None
            self.confirm_data()
        elif len(pending := self.sped.pending) < unacknowledged:
            pair.proven |= not self._guessable
            self._bare = [bare for bare in self._bare if bare in pending]
        return datagram

    def embed(self, message: Message, pair: Pair, room: int, now: float) -> bool:
        """The ICE agent's `Embed` hook."""
        response = message.kind is Class.SUCCESS
        if response and self._libwebrtc and self.sped and not self._dtls.connected:
            self._held_until = now + self._config.libwebrtc_gap
        self._questions += not response
        handshaking = not self._dtls.connected or (self._flight and not self._last_word)
        if self.sped is None or not (handshaking or (response and self._peer_embeds)):
            return False
        if pair.valid and not (response and self._may_respond_with_flight(pair, now)):
            room = 0
        attributes = self.sped.outgoing(room - message.size, rotate=not pair.valid)
        message.attributes.update(attributes)
        if DATA not in attributes:
            return False
        if not self._last_word:
            self._dtls.defer_retransmission(now)
        if pair.valid:
            self._responded = pair, now
            self._bare = list(self.sped.pending[1:])
            self._repeat_data()
            self._plan_round(now, _CHECK_SLACK)
        return self.sped.mid_flight

    def poll_transmit(self, pair: Pair, now: float) -> bytes | None:
        """The next datagram to send bare on `pair`."""
        if now >= self._next_round:
            self._start_round(pair)
        if self._control and pair.spend(len(self._control[0])):
            return self._control.pop(0)
        if self._bare:
            if not pair.spend(len(self._bare[0])):
                return None
            if not self._last_word:
                self._dtls.defer_retransmission(now)
            self._plan_round(now)
            return self._bare.pop(0)
        if now < self._held_until:
            return None
        self._held_until = -math.inf
        while self._repeated:
            datagram = self._repeated.pop(0)
            if pair.spend(len(datagram)):
                self._plan_round(now)
                return datagram
        if self.outbox and pair.spend(len(self.outbox[0])):
            if self.outbox[0] in self._first_data:
                self._plan_round(now)
            return self.outbox.popleft()
        return None

    def next_deadline(self) -> float:
        waiting = (
            self._held_until > -math.inf and not self._bare and (self.outbox or self._repeated)
        )
        return min(self._next_round, self._held_until if waiting else math.inf)

    def _set_flight(self, datagrams: tuple[bytes, ...]) -> None:
        self._flight = datagrams
        # Only a HelloRetryRequest holds nothing random, so that its checksum proves no address.
        self._guessable = not self._dtls.is_client and self._dtls.group is None
        self._bare = list(datagrams)
        self._responded = None, -math.inf
        if self.sped:
            self.sped.set_flight(datagrams)

    def _may_respond_with_flight(self, pair: Pair, now: float) -> bool:
        """The checks that carry one hello's fragments get one flight between them."""
        last_pair, time = self._responded
        return pair is not last_pair or now - time >= self._config.ice.check_interval / 2

    def _plan_round(self, now: float, slack: float = 1) -> None:
        if self.sped and self._rounds > 0 and (slack > 1 or self._next_round == math.inf):
            self._next_round = now + self._config.ice.check_interval * slack

    def _start_round(self, pair: Pair) -> None:
        self._next_round = math.inf
        self._rounds -= 1
        flight = self.sped.pending if self.sped else ()
        # A repeat that had to wait for credit would take it from a response or from new data.
        if not self._bare and pair.affords(sum(map(len, flight))):
            self._bare = list(flight)
            self._repeat_data()
        if self._rounds <= 0 and self._dtls.connected:
            self._first_room = 0
            self._first_data = []

    def _repeat_data(self) -> None:
        self._repeated = [data for data in self._first_data if data not in self.outbox]
