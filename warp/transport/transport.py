"""The transport's state machine, over the phases of `warp.transport.phases`.

After `receive`, `handle_timeout` or any method that sends:

1. call `poll_event` until it gives None, and act on the events;
2. call `poll_transmit` until it gives None, and send the datagrams;
3. call `handle_timeout` at `next_deadline`. Calling it early is harmless.

Datagrams are built when they are polled, so that a check carries the current flight.

Everything that touches ICE or the handshake ends in `_advance`, which takes in what those two have
learnt and moves the phase on. Only starting DTLS and `close` change the phase without it.

Once ICE and DTLS have nothing more to send, the transport remembers their next timer. It asks them
nothing until that time comes or `_advance` runs again.

A connected transport that has nothing but data to send is *settled*. It grants its path to the
media flow, until `_advance` revokes the grant. Only a proven path is granted, so media that
bypasses the transport cannot exceed the amplification limit.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from warp import dtls, sped, stun
from warp.config import Config
from warp.dtls.psk import AcceptEarlyData, FindPsk
from warp.events import (
    Connected,
    DataReceived,
    EarlyWritable,
    PathSelected,
    TransportEvent,
)
from warp.ice import Pair
from warp.ice.generations import Generations
from warp.parameters import SPED_OPTIONS, Candidate, IceCredentials, TransportParameters
from warp.reason import Closed, Reason, StateError
from warp.rtp.flow import MediaFlow
from warp.rtt import RttEstimator
from warp.transport.carrier import Carrier
from warp.transport.first_flight import FirstFlight
from warp.transport.phases import TRANSITIONS, Phase
from warp.wire import (
    AFTER_DTLS,
    FIRST_DTLS,
    Address,
    Datagram,
    DecodeError,
    Entropy,
    Kind,
    classify,
)

HANG_UP = Reason("closed", "this side closed the call", error=False)

_MAX_HELD = 64
"""Datagrams kept that came too soon: DTLS before the answer, SRTP before the peer is verified."""
_MAX_HELD_SIZE = 2048
_LONGEST_WAIT = 2.0
"""Seconds, past a round trip, for which a flight waits while checks get through. DTLS's timer
alone would fit only six or seven tries into the handshake's time limit."""
_REPLACEMENT_WINDOW = 5.0
"""Seconds for an answer to reach the peer, and for its close_notify to come back."""
_EMBEDDED_MTU = 900
"""As libwebrtc's. A post-quantum flight is two datagrams either way, and these pass more paths."""
# Looking up a member of an enum costs as much as a call.
_EARLY, _VERIFIED, _CONNECTED = Phase.EARLY, Phase.VERIFIED, Phase.CONNECTED


class Transport:
    """One bundled WebRTC transport. It takes parameters, and knows nothing of SDP or SCTP."""

    def __init__(
        self,
        config: Config | None = None,
        *,
        certificate: dtls.Certificate | None = None,
        credentials: IceCredentials | None = None,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
        keylog: Callable[[str], None] | None = None,
    ) -> None:
        self.config = config = config or Config()
        """The settings that it was made with."""
        self.certificate = certificate or dtls.Certificate.generate()
        """This side's certificate."""
        self.rtt = rtt or RttEstimator()
        """The estimate of the round-trip time, which all the timers share."""
        self.dtls: dtls.Connection | None = None
        """The DTLS connection, once `start` has been called."""
        self.path: Pair | None = None
        """The candidate pair on which data is sent."""
        self.reason: Reason | None = None
        """Why the transport closed, once it has."""
        self.dropped = 0
        """Datagrams that were not understood or not authentic."""
        self._phase = Phase.NEW
        self._entropy = entropy
        self._keylog = keylog
        self._psk: dict[bool, dict[str, Any]] = {}
        """The arguments for DTLS, by whether they are a client's."""
        credentials = credentials or IceCredentials.generate(entropy)
        self._ice = Generations(credentials, config.ice, config.mtu, self.rtt, entropy)
        self._carrier = Carrier(config)
        self._handshake_mtu = config.mtu
        self._flow = MediaFlow(self._carrier.outbox)
        self._first_flight: FirstFlight | None = None
        """Takes a client's early data, between `start` and the first poll."""
        self._early_data = config.early_data
        self._held: list[tuple[bytes, Pair]] = []
        self._undelivered: list[bytes] = []
        """Data from a verified peer, to which there is no path yet."""
        self._events: deque[TransportEvent | bytes] = deque()
        """Data is kept as it came, and becomes a `DataReceived` only if it is polled."""
        self._idle_until = -math.inf
        """ICE and DTLS have nothing to do before this time. The carrier runs its own timers when
        it is polled."""
        self._new_dtls: tuple[TransportParameters, float] | None = None
        """The peer, if it may be about to replace DTLS, and until when."""
        self._replaced: Reason | None = None
        """How the earlier DTLS connection ended."""

    @property
    def local(self) -> TransportParameters:
        """What the peer needs to know of this side."""
        return TransportParameters(
            ice=self._ice.current.credentials,
            fingerprints=(self.certificate.fingerprint(),),
            lite=self._ice.lite,
            options=("trickle", *(SPED_OPTIONS if self.config.sped else ())),
            candidates=tuple(self._ice.local_candidates),
        )

    @property
    def ufrags(self) -> tuple[str, ...]:
        """The local ufrags to which checks are answered: two during an ICE restart."""
        return self._ice.ufrags

    @property
    def sped(self) -> bool:
        """Whether SPED was negotiated and the peer really used it."""
        return bool(self.dtls and self._carrier.sped and self._carrier.sped.peer_supports)

    @property
    def connected(self) -> bool:
        """Whether the peer is verified and there is a path to it."""
        return self._phase is _CONNECTED

    @property
    def confidential(self) -> bool:
        """Whether only the right peer can read what is sent, so that it needs no `early`. That is
        so once connected, and for a server from the hello on if the hello proved a PSK."""
        phase = self._phase
        return phase is _CONNECTED or bool(phase is _EARLY and self.dtls and self.dtls.writable)

    @property
    def early_writable(self) -> bool:
        """Whether `early=True` sends are possible although the peer is not yet verified."""
        if self._phase is _VERIFIED:
            return bool(self._early_data and self.dtls and self.dtls.early_writable)
        return self._phase is _EARLY

    @property
    def _init_writable(self) -> bool:
        """Whether `_send_init` is possible. With SPED it goes only as early data does,
        since it too can make libwebrtc withhold its Finished."""
        connection = self.dtls
        if not (self.config.early_init and connection and connection.early_writable):
            return False
        return not connection.is_client and (self.early_writable or self._carrier.sped is None)

    @property
    def mtu(self) -> int:
        """The largest UDP payload, lowered if the handshake had to be cut smaller.
        Plain loss can cause that too, so it is where a search starts."""
        if self.dtls and self.dtls.mtu < self._handshake_mtu:
            return self.dtls.mtu
        return self.config.mtu

    @property
    def has_srtp(self) -> bool:
        """Whether the handshake has yielded SRTP keys."""
        return self._flow.has_keys

    @property
    def ready(self) -> bool:
        """Whether there is a path and nothing queued, so that what is sent next leaves at once."""
        return self.path is not None and self.dtls is not None and not self._carrier.outbox

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        """Add an address from which this side can send and receive."""
        self._ice.add_local_candidate(candidate, now)
        self._advance()

    def remove_local_candidate(self, candidate: Candidate, now: float) -> None:
        """Withdraw a candidate whose address has gone. Data moves to another path."""
        self._ice.remove_local_candidate(candidate, now)
        self._advance()

    def _set_bases(self, bases: Sequence[Candidate], now: float) -> None:
        """Check from these, in place of host candidates that are a NAT's addresses."""
        self._ice.set_bases(bases, now)
        self._advance()

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """Add a trickled candidate. One with an mDNS name must be resolved first."""
        self._ice.current.add_remote_candidate(candidate, now)
        self._advance()

    def _adapt_to_offer(self, offer: TransportParameters) -> None:
        """Before `local` goes into the first answer: see `IceConfig.full_for_aioice`."""
        if self._phase is Phase.NEW:
            self._ice.adapt_to_offer(offer)

    def offer_psk(self, psk: dtls.Psk) -> None:
        """Before `start`: as the DTLS client, offer this key in place of certificates. If the
        role turns out to be the server's, nothing leaves early unless `accept_psk` was called."""
        self._require_new()
        self._psk[True] = {"psk": psk}

    def accept_psk(self, find: FindPsk, accept_early_data: AcceptEarlyData | None = None) -> None:
        """Before `start`: as the DTLS server, take the keys that `find` knows. Early data that is
        accepted comes as `DataReceived` before `Connected`. See `warp.dtls.Connection`."""
        self._require_new()
        self._psk[False] = {"find_psk": find, "accept_early_data": accept_early_data}

    def start(
        self, remote: TransportParameters, *, controlling: bool, dtls_client: bool, now: float
    ) -> None:
        """Begin ICE and DTLS. SPED is used if `remote` has its option and this side wants it."""
        self._require_new()
        self._ice.start(remote, controlling, now)
        self._ice.current.eager = remote.lite
        self._ice.current.aggressive = not (remote.lite or (self.config.sped and remote.sped))
        self._start_dtls(remote, dtls_client)
        self._release_held(now)
        self._advance()

    def restart_ice(self, credentials: IceCredentials | None = None) -> None:
        """Take new credentials. Data stays on the old path until a new one is valid."""
        self._ice.restart(credentials or IceCredentials.generate(self._entropy))

    @property
    def restarting(self) -> bool:
        """Whether `restart_ice` still waits for its `resume_ice`."""
        return self._ice.restarting

    def cancel_restart(self, now: float) -> None:
        """Go back to the old credentials, as when an offer is withdrawn."""
        self._ice.cancel_restart(now)
        self._advance()

    def resume_ice(self, remote: TransportParameters, *, controlling: bool, now: float) -> None:
        """Take the peer's parameters from a later offer or answer, as after `restart_ice`."""
        self._ice.start(remote, controlling, now)
        self._advance()

    def send_data(self, data: bytes, *, early: bool = False) -> None:
        """Send one DTLS record.

        With `early=True` a DTLS 1.3 server may send before the client's Finished. That reaches
        whoever sent the first hello: anyone with the ICE password, or anyone on the path.
        """
        connection = self.dtls if self.dtls and self._flow.path else self._writable(early)
        if self._carrier.send_data(connection.protect(data, early=early)):
            self._flow.path = None  # The carrier will repeat it.

    def _send_init(self, packet: bytes) -> None:
        """Send SCTP's INIT behind the server's first flight."""
        if not (self.dtls and self._init_writable):
            raise StateError("cannot send: the server's flight is not ready")
        self._carrier.send_data(self.dtls.protect(packet, early=True))

    def _repeat_final(self) -> None:
        """Put a DTLS 1.2 server's last flight ahead of what is sent next."""
        if self._carrier.repeat_final():
            self._flow.path = None

    def send_rtp(self, packet: bytes, *, early: bool = False) -> None:
        """Protect and send one RTP packet. `early` is as for `send_data`."""
        self._writable(early)
        if not self._flow.may_send(early):
            raise StateError("the peer did not negotiate SRTP")
        self._flow.send(packet)

    def send_rtcp(self, packet: bytes, *, early: bool = False) -> None:
        """Protect and send one compound RTCP packet. `early` is as for `send_data`."""
        self.send_rtp(packet, early=early)  # The flow tells the two apart by their second byte.

    def confirm_data(self) -> None:
        """Say that the peer has acknowledged data, which ends the repeats of the first records."""
        self._carrier.confirm_data()
        if self.dtls:
            self.dtls.confirm_data()

    def update_keys(self, now: float) -> None:
        """Start a DTLS 1.3 KeyUpdate. It also happens by itself before the AEAD's limit."""
        self._writable(early=False).update_keys(now)
        self._advance()

    def close(self, reason: Reason = HANG_UP) -> None:
        """Tell the peer and stop. Poll once more for the last datagrams."""
        if self._phase is not Phase.CLOSED:
            if self.dtls:
                self.dtls.close(error=reason.error)
            # What is queued may be SCTP's ABORT, without which an error looks like a hang-up.
            self._stop(reason, flush=True)

    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> bool:
        """Take a datagram. Returns whether it was recognised as belonging to this transport."""
        if self.reason:
            return False
        path = self.path
        on_grant = path and self._flow.path and path.remote == remote and path.local == local
        if on_grant and FIRST_DTLS <= data < AFTER_DTLS:
            accepted = self._receive_dtls(data, path, now)
        elif (kind := classify(data)) is Kind.STUN:
            accepted = self._receive_stun(data, remote, local, now)
        elif (pair := self._find_pair(remote, local)) is None:
            accepted = False
        elif kind is Kind.DTLS:
            accepted = self._receive_bare(data, pair, now)
        else:
            accepted = self._receive_srtp(data, kind, pair, now)
        if not accepted:
            self.dropped += 1
        return accepted

    def poll_event(self) -> TransportEvent | None:
        """The next event, or None if there is none."""
        event = self._events.popleft() if self._events else None
        return DataReceived(event) if isinstance(event, bytes) else event

    def poll_transmit(self, now: float) -> Datagram | None:
        """The next datagram to send, or None if there is none."""
        carrier, path = self._carrier, self.path
        if now >= self._idle_until:
            if path or (carrier.sped and self._ice.current.pairs):
                carrier.collect(now)
            if check := self._ice.poll_transmit(now, carrier.embed):
                return check
            self._flow.path, self._idle_until = None, self._earliest_timer()
        elif granted := self._flow.path:
            if carrier.outbox:
                return Datagram(now, granted.local, granted.remote, carrier.outbox.popleft())
            return None
        if path is None:
            return None
        if carrier.check_first and (check := self._challenge(path, now)):
            return check
        if payload := carrier.poll_transmit(path, now):
            return Datagram(now, path.local, path.remote, payload)
        if self.connected and path.proven and carrier.idle:
            self._flow.path = path
        elif carrier.wants_check:
            return self._challenge(path, now)
        return None

    def next_deadline(self) -> float | None:
        """When to call `handle_timeout`, or None if no timer runs."""
        timer = self._idle_until
        if self._flow.path is None:
            if timer == -math.inf:
                timer = self._earliest_timer()
            if self.path and not self.reason:
                timer = min(timer, self._carrier.next_deadline())
        return None if timer == math.inf else timer

    def handle_timeout(self, now: float) -> None:
        """Run the timers that are due. Calling it early is harmless."""
        if self.reason or now < self._idle_until:
            return
        self._ice.handle_timeout(now)
        if self.dtls and self.path:
            if self.dtls.flight_pending and now >= (self.dtls.next_deadline() or math.inf):
                self._carrier.on_timeout()
            self.dtls.handle_timeout(now)
        self._advance()

    def _start_dtls(self, remote: TransportParameters, dtls_client: bool) -> None:
        embeds = self.config.sped and remote.sped
        mtu = self.config.mtu
        if embeds:
            username = f"{remote.ice.ufrag}:{self._ice.current.credentials.ufrag}"
            mtu = sped.dtls_mtu(mtu, None if self.config.ice.lite else username)
            if not self._psk.get(True):  # Early data needs the room.
                mtu = min(mtu, _EMBEDDED_MTU)
        self._handshake_mtu = mtu
        if self._psk.get(True) and dtls_client not in self._psk:
            self._early_data = False  # What is marked early was meant for the PSK's holder.
        self.dtls = dtls.Connection(
            is_client=dtls_client,
            certificate=self.certificate,
            fingerprints=remote.fingerprints,
            config=self.config.dtls,
            mtu=mtu,
            rtt=self.rtt,
            entropy=self._entropy,
            keylog=self._keylog,
            **self._psk.pop(dtls_client, {}),
        )
        self._carrier.start(self.dtls, sped=embeds)
        self._first_flight = self._carrier.first_flight
        self._enter(Phase.HANDSHAKING)

    def _expect_new_dtls(self, remote: TransportParameters, now: float) -> None:
        """The media section that carried the bundle has been rejected. Browsers then close DTLS
        and start it afresh, with the same certificate and ICE credentials."""
        self._new_dtls = remote, now + _REPLACEMENT_WINDOW

    def _replace_dtls(self, old: "dtls.Connection", now: float) -> bool:
        """The peer has closed DTLS. If that was expected, begin a new handshake."""
        assert self._new_dtls and old.reason
        (remote, until), self._new_dtls = self._new_dtls, None
        if now > until or old.reason.error or not self.connected:
            return False
        self._replaced, self._early_data = old.reason, False
        self._carrier = Carrier(self.config)
        self._flow.forget_keys(self._carrier.outbox)
        self._start_dtls(remote, old.is_client)
        return True

    def _challenge(self, path: Pair, now: float) -> Datagram | None:
        if check := self._ice.challenge(path, now, self._carrier.embed):
            self._carrier.on_challenge(check.payload, path)
        self._idle_until = self._earliest_timer()
        return check

    def _advance(self, payloads: Sequence[bytes] = ()) -> None:
        """Take in what ICE and DTLS have learnt, with any data in its place among the events."""
        self._flow.path, self._idle_until = None, -math.inf
        if self.reason:
            return
        old, new = self.path, self._ice.selected
        if new is not old:
            self.path = new
            if new and (old is None or (old.local, old.remote) != (new.local, new.remote)):
                self._events.append(PathSelected(new.local, new.remote))
        reason = self._ice.failure
        while self.dtls and (event := self.dtls.poll_event()):
            if isinstance(event, Closed):
                reason = event.reason
            elif isinstance(event, dtls.Connected):
                self._enter(Phase.VERIFIED)
            elif self._early_data and self.dtls.early_writable and not self.dtls.is_client:
                self._enter(Phase.EARLY)
        if self._phase is _VERIFIED and self.path:
            self._enter(Phase.CONNECTED)
        if payloads and (self.connected or type(payloads[0]) is dtls.EarlyData):
            self._events += payloads
        elif payloads:
            self._undelivered += payloads[: _MAX_HELD - len(self._undelivered)]
        if reason:
            self._stop(reason, flush=not reason.error)

    def _enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self._phase], (self._phase, phase)
        self._phase, self._idle_until = phase, -math.inf
        if self.dtls:
            keys = self.dtls.srtp_keys
            self._flow.open(keys, verified=self.confidential, early=self.early_writable)
        if phase is Phase.EARLY:
            self._events.append(EarlyWritable())
        elif phase is Phase.VERIFIED:
            self._ice.current.eager = False
        elif phase is Phase.CONNECTED:
            self._events += Connected(), *self._undelivered
            self._undelivered = []
            if first := self._first_flight:
                self._first_flight = self._carrier.first_flight = None
                for packet in first.unconfirmed() if self.dtls and self.dtls.connected else ():
                    self.send_data(packet)

    def _require_new(self) -> None:
        if self._phase is not Phase.NEW:
            raise StateError("the transport has already started")

    def _stop(self, reason: Reason, *, flush: bool) -> None:
        if self._replaced and reason.error and self.dtls and not self.dtls.accepted:
            reason = self._replaced  # No new handshake came, so the peer had simply hung up.
        self._enter(Phase.CLOSED)
        self.reason = reason
        self._flow.path = None
        self._held = []
        self._first_flight = self._carrier.first_flight = None
        self._flow.close()
        self._ice.stop()
        self._carrier.stop(flush=flush)
        if self._ice.failure:
            self.path = None  # RFC 7675 §5.1: nothing may be sent without consent.
        self._events.append(Closed(reason))

    def _earliest_timer(self) -> float:
        if self.reason:
            return math.inf
        timer = self._ice.next_deadline()
        # Until there is a path, checks carry the flight and DTLS's timer has nothing to add.
        handshake = self.dtls.next_deadline() if self.path and self.dtls else None
        return timer if handshake is None else min(timer, handshake)

    def _writable(self, early: bool) -> "dtls.Connection":
        if self.dtls and (self.confidential or (early and self.early_writable)):
            return self.dtls
        raise StateError(f"cannot send: {self.reason or 'the transport is not connected'}")

    def _find_pair(self, remote: Address, local: Address) -> Pair | None:
        pair = self.path
        if pair and pair.remote == remote and pair.local == local:
            return pair
        return self._ice.find_pair(local, remote)

    def _receive_stun(self, data: bytes, remote: Address, local: Address, now: float) -> bool:
        try:
            message = data.message if isinstance(data, stun.Decoded) else stun.Message.decode(data)
        except DecodeError:
            return False
        pair = self._ice.receive(message, len(data), remote, local, now)
        if pair:
            datagram, proves_address = self._carrier.on_stun(message, pair)
            if self.dtls and self.dtls.flight_pending and pair.proven and pair.heard == now:
                self.dtls.retransmit_after(_LONGEST_WAIT, now)
            if proves_address:
                self._ice.on_receipt(pair)
            if datagram and self.dtls:
                self._receive_dtls(datagram, None, now)
                return True
            if datagram:
                self._hold(datagram, pair)
        self._advance()
        if self._held and self.connected:
            self._release_held(now)
        return pair is not None

    def _receive_bare(self, data: bytes, pair: Pair, now: float) -> bool:
        if not pair.proven:
            pair.earn(len(data))
        if self.config.early_data_needs_password and not self.early_writable:
            self._early_data = False
        return self._receive_dtls(data, pair, now) if self.dtls else self._hold(data, pair)

    def _receive_dtls(self, data: bytes, pair: Pair | None, now: float) -> bool:
        """`pair` is None for an embedded datagram, which says nothing new about its path."""
        connection = self.dtls
        assert connection
        payloads, accepted, authentic, control = connection.process(data, now)
        established = self._phase is _CONNECTED and connection.connected
        if payloads and established and not control and pair and pair is self.path and pair.proven:
            pair.heard = now
            self._events += payloads
            return True
        if self._new_dtls and connection.reason and self._replace_dtls(connection, now):
            self._events += payloads
            return True
        if pair and authentic:
            self._ice.on_traffic(pair, now, verified=connection.connected)
        if pair and not (payloads and established):
            self._carrier.on_bare(data)
        if accepted and not self.connected:
            self._carrier.on_progress()
            if pair and self.config.ice.lite:
                # The response on the first path may be lost, and the peer speaking on another.
                self._ice.current.follow(pair, now)
        self._advance(payloads)
        if self._held and self.connected:
            self._release_held(now)
        return accepted

    def _receive_srtp(self, data: bytes, kind: Kind, pair: Pair, now: float) -> bool:
        if kind is not Kind.RTP and kind is not Kind.RTCP:
            return False
        if not self.connected:
            pair.earn(len(data))
            return self._hold(data, pair)
        if (event := self._flow.receive(data, pair, now)) is False:
            return False
        if not (pair is self.path and pair.proven):
            self._ice.on_traffic(pair, now)
            self._advance()
        if event:
            self._events.append(event)
        return True

    def _hold(self, data: bytes, pair: Pair) -> bool:
        fits = len(self._held) < _MAX_HELD and len(data) <= _MAX_HELD_SIZE
        if fits and (data, pair) not in self._held:
            self._held.append((data, pair))
        return fits

    def _release_held(self, now: float) -> None:
        held, self._held = self._held, []
        for data, pair in held:
            kind = classify(data)
            if kind is Kind.DTLS:
                self._receive_dtls(data, None, now)
            elif self.connected:
                self._receive_srtp(data, kind, pair, now)
            else:
                self._held.append((data, pair))
