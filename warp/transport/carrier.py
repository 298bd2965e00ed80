"""Decides how and when DTLS and SRTP datagrams leave: embedded, bare or again.

Without SPED a flight goes bare, once, and DTLS's timer resends it. With SPED:

- until a pair is valid, checks carry the flight;
- a response carries the flight's first datagram; the rest follows bare, then the first data;
- on a valid pair, the flight and the first data go again in a few rounds.

A lite agent has no checks of its own to lose. So the carrier marks a pair as lossy, which speeds
the rounds up, if a hello's parts come out of turn or the peer shows that it lacks our flight.

`Repeats` says when a further copy may leave, in any of these ways.

Bare datagrams leave in the order: ACKs, the flight, repeated data, new data. A pair whose address
is unproven pays for each in credit.
"""

import math
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from warp import dtls
from warp.config import Config
from warp.dtls.flights import FALLBACK_MTUS
from warp.dtls.records import split_records
from warp.ice import Pair
from warp.sped import ACK, DATA, Sped
from warp.stun import Class, Message
from warp.transport.first_flight import FirstFlight
from warp.transport.libwebrtc import EarlyDataGap
from warp.transport.repeats import Repeats
from warp.wire import DecodeError

_MAX_QUEUED = 1024
"""Datagrams of data and media that may wait for a path or for credit; then the oldest go."""
_MAX_ACKS = 8
_IN_ORDER = 3
_NARROW_MTU = FALLBACK_MTUS[-1]


class FlightKind(Enum):
    NONE = "none"
    RETRY = "retry"
    """A HelloRetryRequest. It holds nothing random, so its checksum proves no address."""
    AWAITING = "awaiting"
    """The peer's next flight, or its ACK, ends this one."""
    FINAL = "final"
    """DTLS 1.2's last flight, which nothing answers."""


class Embedded(NamedTuple):
    """What SPED's attributes in one message came to."""

    datagram: bytes | None
    proves_address: bool
    """They acknowledged a datagram that only its receiver could know."""


_NOTHING = Embedded(None, False)


class Carrier:
    """Stands between one DTLS connection and an ICE agent, ours or aioice's.

    Give `on_stun` each authentic message, and `embed` each one that is about to leave. Call
    `collect` whenever DTLS may have something new, then `poll_transmit` until it gives None.
    """

    __slots__ = (
        "_acks",
        "_bare",
        "_config",
        "_dtls",
        "_flight",
        "_flights",
        "_gap",
        "_hello_records",
        "_kind",
        "_largest_hello",
        "_peer_embeds",
        "_repeats",
        "_responded",
        "first_flight",
        "outbox",
        "sped",
    )

    def __init__(self, config: Config) -> None:
        self.sped = Sped() if config.sped else None
        """None once the peer's SDP, or its silence on a valid pair, shows that it has none."""
        self.outbox: deque[bytes] = deque(maxlen=_MAX_QUEUED)
        """Protected data and media."""
        self.first_flight: FirstFlight | None = None
        """A client's early data, until the server is verified."""
        self._config = config
        self._dtls: dtls.Connection | None = None
        self._kind = FlightKind.NONE
        self._flight: tuple[bytes, ...] = ()
        self._flights = 0
        """How many DTLS has given, retransmissions included."""
        self._bare: list[bytes] = []
        """The part of the flight that is to leave bare."""
        self._acks: list[bytes] = []
        self._repeats = Repeats(config)
        self._gap = EarlyDataGap(config.libwebrtc_gap)
        self._responded = False
        """A response has carried this flight. The first always may, whatever went bare."""
        self._peer_embeds = False
        self._hello_records = self._largest_hello = 0

    @property
    def idle(self) -> bool:
        """Whether nothing but `outbox` needs attention."""
        repeats = self._repeats
        waiting = self._bare or self._acks or repeats.queue
        return not waiting and repeats.due is None and self._gap.ends is None

    @property
    def wants_check(self) -> bool:
        """After `poll_transmit` has given None: whether a lite agent should send a check, because
        a flight waits for credit or because early data is about to follow."""
        return bool(self._bare) or (bool(self.outbox or self._repeats.queue) and self._unchecked)

    @property
    def check_first(self) -> bool:
        """Whether new early data is next, and a check should go ahead of it. The gap may be over by
        the time that the application sends, and a path may still bring the two together."""
        return bool(self.outbox) and not self._bare and self._unchecked

    @property
    def _unchecked(self) -> bool:
        if not (self._gap.wants_check and self._dtls):
            return False
        return self._dtls.early_writable and not self._dtls.connected

    def on_challenge(self, check: bytes, pair: Pair) -> None:
        """The check that `wants_check` or `check_first` asked for is leaving."""
        if not self._bare:
            self._gap.on_check(check, pair.lossy)

    def start(self, connection: dtls.Connection, *, sped: bool) -> None:
        """Until now, embedded datagrams were only acknowledged and handed on."""
        self._dtls = connection
        if connection.early_data_room:
            self.first_flight = FirstFlight(connection)
        if sped:
            self._repeats.start()
        else:
            self.sped = None

    def collect(self, now: float) -> None:
        """Take what DTLS has to send."""
        if (connection := self._dtls) is None:
            return
        while transmission := connection.poll_transmit(now):
            kind, datagrams = transmission
            if kind == "flight":
                if self.first_flight:
                    datagrams = self.first_flight.bundle(datagrams)
                retry = not connection.is_client and connection.group is None
                self._set_flight(FlightKind.RETRY if retry else FlightKind.AWAITING, datagrams)
            elif kind == "final":
                self._set_flight(FlightKind.FINAL, datagrams)
            elif kind == "alert":
                self.outbox.extend(datagrams)
            else:
                self._acks = [*self._acks, *datagrams][-_MAX_ACKS:]
        if self._flight and self._kind is not FlightKind.FINAL and not connection.flight_pending:
            self._set_flight(FlightKind.NONE, ())

    def send_data(self, record: bytes) -> bool:
        """Queue a DTLS record. Returns whether it will be repeated, as the first MTU of them is."""
        self.outbox.append(record)
        return self._repeats.room > 0 and self._repeats.keep(record)

    def confirm_data(self) -> None:
        """The peer has acknowledged data, so there is no need to repeat any."""
        self._repeats.release_data()
        self._repeats.queue = []

    def repeat_final(self) -> bool:
        """Returns whether there is such a flight."""
        if final := self._kind is FlightKind.FINAL:
            self._bare = list(self._flight)
        return final

    def stop(self, *, flush: bool) -> None:
        """Send nothing more but DTLS's alert and, with `flush`, the queued data before it."""
        self._set_flight(FlightKind.NONE, ())
        self._repeats.stop()
        self._gap.ends = None
        if not flush:
            self.outbox.clear()

    def on_progress(self) -> None:
        """The handshake has moved on."""
        if self.sped:
            self._repeats.renew()

    def on_timeout(self) -> None:
        """DTLS's timer is about to resend a flight of which SPED has sent several copies, so the
        path may well drop large datagrams (RFC 9147 §4.4). DTLS cannot count those copies."""
        large = self.sped and any(len(datagram) > _NARROW_MTU for datagram in self.sped.pending)
        if large and self._dtls and self._repeats.repeated:
            self._dtls.lower_mtu(_NARROW_MTU)

    def on_bare(self, datagram: bytes) -> None:
        """A handshake datagram came outside STUN. SPED acknowledges those too."""
        if self.sped and self.sped.peer_supports is False and self._dtls:
            self._end_sped()
        elif self.sped:
            self.sped.acknowledge(datagram)

    def on_stun(self, message: Message, pair: Pair) -> Embedded:
        sped, request = self.sped, message.kind is Class.REQUEST
        if self._dtls is None:
            return Embedded(sped.incoming(message.attributes), False) if sped else _NOTHING
        if sped is None:
            # Firefox ignores a hello that comes before its own check has succeeded.
            if request and pair.requests == 1 and self._kind is not FlightKind.FINAL:
                self._bare = list(self._flight)
            return _NOTHING
        if request:
            self._gap.on_request(message)
            self._peer_embeds = ACK in message.attributes or DATA in message.attributes
        unacknowledged = len(sped.pending)
        datagram = sped.incoming(message.attributes)
        if not (sped.peer_supports or request):
            self._end_sped()
            return Embedded(datagram, False)
        if receipt := len(sped.pending) < unacknowledged:
            self._bare = [bare for bare in self._bare if bare in sped._to_repeat]
            self._repeats.size = sum(map(len, sped._to_repeat))
        if datagram and not (self._flights or self._dtls.flight_pending):
            self._follow_hello(datagram, pair)
        elif not request and self._config.ice.lite:
            pair.lossy |= self._lacks_flight(sped, answered=datagram is not None)
        self._repeats.resume(pair)
        return Embedded(datagram, receipt and self._kind is not FlightKind.RETRY)

    def embed(self, message: Message, pair: Pair, room: int, now: float) -> bool:
        """The ICE agent's `Embed` hook."""
        sped, connection = self.sped, self._dtls
        if sped is None:
            return False
        if connection is None:
            if sped.peer_supports:  # Otherwise the answer may yet say that it has no SPED.
                message.attributes.update(sped.outgoing(0))
            return False
        response = message.kind is Class.SUCCESS
        if response and not connection.connected:
            self._gap.open(now)
        handshaking = not connection.connected or self._kind is FlightKind.AWAITING
        if not (handshaking or (response and self._peer_embeds)):
            return False
        if pair.valid:
            due = not self._responded or self._config.embed_in_every_response
            carries = response and (due or self._repeats.allows(pair, now))
        else:
            carries = sped.mid_flight or self._repeats.allows(pair, now)
        room = room if carries else 0
        attributes = sped.outgoing(room and room - message.size, rotate=not pair.valid)
        message.attributes.update(attributes)
        if DATA not in attributes:
            return False
        self._on_flight_sent(now)
        if pair.valid:
            self._responded = True
            self._bare = list(sped.pending[1:] if sped.peer_supports else sped.pending)
            self._repeat_data()
        self._repeats.on_sent(pair, now, in_response=True)
        return sped.mid_flight

    def poll_transmit(self, pair: Pair, now: float) -> bytes | None:
        """The next datagram to send bare on `pair`."""
        repeats = self._repeats
        if repeats.due is not None and now >= repeats.due:
            self._start_round(pair, now)
        if self._acks and pair.spend(len(self._acks[0])):
            return self._acks.pop(0)
        if self._bare:
            if self._must_challenge_first(pair) or not pair.spend(len(self._bare[0])):
                return None
            self._on_flight_sent(now)
            repeats.on_sent(pair, now)
            return self._bare.pop(0)
        while self._gap.copies:
            check = self._gap.copies.pop()
            if pair.affords(len(check) + self._data_reserve(pair)) and pair.spend(len(check)):
                return check
        if self._gap.holds(now):
            return None
        while repeats.queue:
            record = repeats.queue.pop(0)
            if pair.spend(len(record)):
                repeats.on_sent(pair, now)
                return record
        if self.outbox and pair.spend(len(self.outbox[0])):
            if self.outbox[0] in repeats.data:
                repeats.on_sent(pair, now)
            return self.outbox.popleft()
        return None

    def next_deadline(self) -> float:
        deadline = math.inf if self._repeats.due is None else self._repeats.due
        if self._gap.ends is not None and not self._bare and (self.outbox or self._repeats.queue):
            return min(deadline, self._gap.ends)
        return deadline

    def _follow_hello(self, datagram: bytes, pair: Pair) -> None:
        """A hello's records are numbered from zero, and checks carry them in turn. So until it is
        complete, any but the next record shows that a check was lost."""
        self._largest_hello = max(self._largest_hello, len(datagram))
        with suppress(DecodeError):
            for record in split_records(datagram):
                if record.epoch == 0 and record.sequence is not None:
                    pair.lossy |= record.sequence != self._hello_records
                    self._hello_records += 1

    def _lacks_flight(self, sped: Sped, *, answered: bool) -> bool:
        """Whether the response to a check that followed our whole flight shows a loss. It should
        have `answered` the flight. If nothing large has crossed the path, its MTU may be why."""
        if self._bare or self._kind is not FlightKind.AWAITING:
            return False
        largest = max(self._largest_hello, *map(len, sped._acknowledged), 0)
        return largest > _NARROW_MTU and (bool(sped._to_repeat) or not answered)

    def _data_reserve(self, pair: Pair) -> int:
        """The first data, which may not be queued yet, has first call on the credit. If a repeat
        is likely to be needed, as after a loss or a large hello, it keeps only what it takes."""
        likely = pair.lossy or self._largest_hello > _NARROW_MTU
        repeated = sum(map(len, self._repeats.queue))
        return repeated if likely and repeated else self._config.mtu

    def _end_sped(self) -> None:
        """The peer has a valid pair and has used no attribute, so flights go bare from now on."""
        self.sped = None
        self._repeats.stop()

    def _set_flight(self, kind: FlightKind, datagrams: tuple[bytes, ...]) -> None:
        self._kind, self._flight = kind, datagrams
        self._flights += bool(datagrams)
        # A short queue drops the end of every burst, so after many tries another datagram leads.
        turn = self._flights % len(datagrams) if datagrams and self._flights > _IN_ORDER else 0
        self._bare = [*datagrams[turn:], *datagrams[:turn]]
        self._responded = False
        self._repeats.on_flight(sum(map(len, datagrams)))
        if self.sped:
            self.sped.set_flight(datagrams)

    def _on_flight_sent(self, now: float) -> None:
        self._gap.ask_check()
        if self._dtls and self._kind is not FlightKind.FINAL:
            self._dtls.defer_retransmission(now)

    def _must_challenge_first(self, pair: Pair) -> bool:
        """A peer that nominated in its only check may send nothing more. A hello would use up its
        credit, and if that were lost, or ignored as FFmpeg does, nothing could follow it."""
        if not (self._config.ice.lite and self._dtls and self._dtls.is_client):
            return False
        twice = 2 * sum(map(len, self._flight))
        return pair.nominated and pair.requests == 1 and not pair.affords(twice)

    def _start_round(self, pair: Pair, now: float) -> None:
        last = self._repeats.take_round()
        flight = self.sped._to_repeat if self.sped else ()
        # A repeat that had to wait for credit would take it from a response or from new data.
        if not self._bare and pair.affords(sum(map(len, flight))):
            self._bare = list(flight)
            self._repeat_data()
            if self._dtls and not self._dtls.connected:
                self._gap.open(now)
                self._gap.ask_check()
        if last and self._dtls and self._dtls.connected:
            self._repeats.release_data()

    def _repeat_data(self) -> None:
        self._repeats.queue = [data for data in self._repeats.data if data not in self.outbox]
