"""The transport's state machine, over the phases of `warp.transport.phases`.

After `receive`, `handle_timeout` or any method that sends:

1. call `poll_event` until it gives None, and act on the events;
2. call `poll_transmit` until it gives None, and send the datagrams;
3. call `handle_timeout` at `next_deadline`. Calling it early is harmless.

Datagrams are built when they are polled, so that a check carries the current flight.

Whatever touches ICE or the handshake ends in `_advance`, the one place that changes the phase. A
connected transport with nothing but data to send is *settled*: it remembers its path and its next
timer, and asks neither ICE nor DTLS until `_advance` runs again. Only a proven path is remembered,
so the short cut cannot pass the amplification limit.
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
    RtcpReceived,
    RtpReceived,
    TransportEvent,
)
from warp.ice import Pair
from warp.ice.generations import Generations
from warp.parameters import SPED_OPTIONS, Candidate, IceCredentials, TransportParameters
from warp.reason import Closed, Reason, StateError
from warp.rtp import Srtp
from warp.rtt import RttEstimator
from warp.transport.carrier import Carrier
from warp.transport.first_flight import FirstFlight
from warp.transport.phases import TRANSITIONS, Phase
from warp.wire import Address, Datagram, DecodeError, Entropy, Kind, classify

HANG_UP = Reason("closed", "this side closed the call", error=False)

_MAX_HELD = 64
"""Datagrams kept that came too soon: DTLS before the answer, SRTP before the peer is verified."""
_MAX_HELD_SIZE = 2048
_LONGEST_WAIT = 2.0
"""Seconds, past a round trip, for which a flight waits while checks get through. DTLS's timer
alone would fit only six or seven tries into the handshake's time limit."""
_EMBEDDED_MTU = 900
"""As libwebrtc's. A post-quantum flight is two datagrams either way, and these pass more paths."""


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
        self.certificate = certificate or dtls.Certificate.generate()
        self.rtt = rtt or RttEstimator()
        self.dtls: dtls.Connection | None = None
        """Set by `start`."""
        self.path: Pair | None = None
        """The candidate pair on which data is sent."""
        self.connected = False
        """The peer is verified, and there is a path to it."""
        self.confidential = False
        """Only the right peer can read what is sent, so it needs no `early`: once connected, and
        for a server from the hello on if that proved a PSK."""
        self.first_flight: FirstFlight | None = None
        """Internal. Takes a client's early data, between `start` and the first poll."""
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
        self._srtp: Srtp | None = None
        self._early_data = config.early_data
        self._held: list[tuple[bytes, Pair]] = []
        self._undelivered: list[bytes] = []
        """Data from a verified peer, to which there is no path yet."""
        self._events: deque[TransportEvent] = deque()
        self._settled: Pair | None = None
        self._settled_until = math.inf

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
    def early_writable(self) -> bool:
        """Whether `early=True` sends are possible although the peer is not yet verified."""
        if self._phase is Phase.VERIFIED:
            return bool(self._early_data and self.dtls and self.dtls.early_writable)
        return self._phase is Phase.EARLY

    @property
    def init_writable(self) -> bool:
        """Internal. Whether `send_init` is possible. With SPED it goes only as early data does,
        since it too can make libwebrtc withhold its Finished."""
        connection = self.dtls
        if not (self.config.early_init and connection and connection.early_writable):
            return False
        return not connection.is_client and (self.early_writable or self._carrier.sped is None)

    @property
    def mtu(self) -> int:
        """Internal. The largest UDP payload, lowered if the handshake had to be cut smaller.
        Plain loss can cause that too, so it is where a search starts."""
        if self.dtls and self.dtls.mtu < self._handshake_mtu:
            return self.dtls.mtu
        return self.config.mtu

    @property
    def has_srtp(self) -> bool:
        """Whether the handshake has yielded SRTP keys."""
        return self.srtp is not None

    @property
    def ready(self) -> bool:
        """Whether there is a path and nothing queued, so that what is sent next leaves at once."""
        return self.path is not None and self.dtls is not None and not self._carrier.outbox

    @property
    def srtp(self) -> Srtp | None:
        """Internal. Made on first use, which a call without media never has."""
        if self._srtp is None and self.dtls and (keys := self.dtls.srtp_keys()):
            self._srtp = Srtp(keys.profile, keys.local, keys.remote)
        return self._srtp

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        self._ice.add_local_candidate(candidate, now)
        self._advance()

    def remove_local_candidate(self, candidate: Candidate, now: float) -> None:
        """Internal. Its address has gone: later descriptions leave it out, and data moves on."""
        self._ice.remove_local_candidate(candidate, now)
        self._advance()

    def set_bases(self, bases: Sequence[Candidate], now: float) -> None:
        """Internal. Check from these, in place of host candidates that are a NAT's addresses."""
        self._ice.set_bases(bases, now)
        self._advance()

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """Add a trickled candidate. One with an mDNS name must be resolved first."""
        self._ice.current.add_remote_candidate(candidate, now)
        self._advance()

    def suit(self, offer: TransportParameters) -> None:
        """Internal. Before `local` goes into the first answer: see `IceConfig.full_for_aioice`."""
        if self._phase is Phase.NEW:
            self._ice.suit(offer)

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
        embeds = self.config.sped and remote.sped
        self._ice.start(remote, controlling, now)
        self._ice.current.eager = remote.lite
        self._ice.current.aggressive = not (remote.lite or embeds)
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
        self.first_flight = self._carrier.first_flight
        self._enter(Phase.HANDSHAKING)
        self._release_held(now)
        self._advance()

    def restart_ice(self, credentials: IceCredentials | None = None) -> None:
        """Take new credentials. Data stays on the old path until a new one is valid."""
        self._ice.restart(credentials or IceCredentials.generate(self._entropy))

    @property
    def restarting(self) -> bool:
        """Internal. Whether `restart_ice` still waits for its `resume_ice`."""
        return self._ice.restarting

    def cancel_restart(self, now: float) -> None:
        """Internal. Go back to the old credentials, as when an offer is withdrawn."""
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
        repeated = self._carrier.send_data(self._writable(early).protect(data, early=early))
        if repeated and self._settled:
            self._advance()

    def send_init(self, packet: bytes) -> None:
        """Internal. Send SCTP's INIT behind the server's first flight."""
        if not (self.dtls and self.init_writable):
            raise StateError("cannot send: the server's flight is not ready")
        self._carrier.send_data(self.dtls.protect(packet, early=True))

    def repeat_final(self) -> None:
        """Internal. Put a DTLS 1.2 server's last flight ahead of what is sent next."""
        if self._carrier.repeat_final():
            self._settled = None

    def send_rtp(self, packet: bytes, *, early: bool = False) -> None:
        """Protect and send one RTP packet. `early` is as for `send_data`."""
        self._carrier.outbox.append(self._writable_srtp(early).protect_rtp(packet))

    def send_rtcp(self, packet: bytes, *, early: bool = False) -> None:
        self._carrier.outbox.append(self._writable_srtp(early).protect_rtcp(packet))

    def send_protected(self, packet: bytes, *, early: bool = False) -> None:
        """Internal. Send what the media plane has protected with `srtp`."""
        self._writable(early)
        self._carrier.outbox.append(packet)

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
        kind = classify(data)
        if kind is Kind.STUN:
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

    def media_pair(self, remote: Address, local: Address) -> Pair | None:
        """Internal. The pair between these addresses, if media from it can be read now."""
        return self._find_pair(remote, local) if self.connected else None

    def on_traffic(self, pair: Pair, now: float) -> bool:
        """Internal. Fresh, authentic SRTP came on `pair`. Returns whether that leaves nothing to
        poll."""
        if pair is self.path and pair.proven:
            pair.heard = now
        else:
            self._ice.on_traffic(pair, now)
            self._advance()
        return not (self._settled is None or self._events or self._carrier.outbox)

    def settled(self) -> Pair | None:
        """Internal. The path, if a datagram may leave by it now and ahead of nothing."""
        return None if self._events or self._carrier.outbox else self._settled

    def poll_event(self) -> TransportEvent | None:
        return self._events.popleft() if self._events else None

    def poll_transmit(self, now: float) -> Datagram | None:
        carrier = self._carrier
        if (path := self._settled) and now < self._settled_until:
            if carrier.outbox:
                return Datagram(now, path.local, path.remote, carrier.outbox.popleft())
            return None
        path = self.path
        if path or (carrier.sped and self._ice.current.pairs):
            carrier.collect(now)
        if check := self._ice.poll_transmit(now, carrier.embed):
            return check
        self._settled = None
        if path is None:
            return None
        if carrier.check_first and (check := self._challenge(path, now)):
            return check
        if payload := carrier.poll_transmit(path, now):
            return Datagram(now, path.local, path.remote, payload)
        if self.connected and path.proven and carrier.idle:
            self._settled, self._settled_until = path, self._earliest_timer()
        elif carrier.wants_check:
            return self._challenge(path, now)
        return None

    def next_deadline(self) -> float | None:
        timer = self._settled_until if self._settled else self._earliest_timer()
        return None if timer == math.inf else timer

    def handle_timeout(self, now: float) -> None:
        if self.reason or (self._settled and now < self._settled_until):
            return
        self._ice.handle_timeout(now)
        if self.dtls and self.path:
            if self.dtls.flight_pending and now >= (self.dtls.next_deadline() or math.inf):
                self._carrier.on_timeout()
            self.dtls.handle_timeout(now)
        self._advance()

    def _challenge(self, path: Pair, now: float) -> Datagram | None:
        if check := self._ice.challenge(path, now, self._carrier.embed):
            self._carrier.on_challenge(check.payload)
        return check

    def _advance(self, payloads: Sequence[bytes] = ()) -> None:
        """Take in what ICE and DTLS have learnt, with any data in its place among the events."""
        self._settled = None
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
        if self._phase is Phase.VERIFIED and self.path:
            self._enter(Phase.CONNECTED)
        if payloads and (self.connected or type(payloads[0]) is dtls.EarlyData):
            self._events.extend(map(DataReceived, payloads))
        elif payloads:
            self._undelivered += payloads[: _MAX_HELD - len(self._undelivered)]
        if reason:
            self._stop(reason, flush=not reason.error)

    def _enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self._phase], (self._phase, phase)
        self._phase = phase
        self.connected = self.confidential = phase is Phase.CONNECTED
        if phase is Phase.EARLY:
            self.confidential = bool(self.dtls and self.dtls.writable)
            self._events.append(EarlyWritable())
        elif phase is Phase.VERIFIED:
            self._ice.current.eager = False
        elif phase is Phase.CONNECTED:
            self._events += Connected(), *map(DataReceived, self._undelivered)
            self._undelivered = []
            if first := self.first_flight:
                self.first_flight = self._carrier.first_flight = None
                for packet in first.unconfirmed() if self.dtls and self.dtls.connected else ():
                    self.send_data(packet)

    def _require_new(self) -> None:
        if self._phase is not Phase.NEW:
            raise StateError("the transport has already started")

    def _stop(self, reason: Reason, *, flush: bool) -> None:
        self._enter(Phase.CLOSED)
        self.reason = reason
        self._settled = None
        self._held = []
        self.first_flight = self._carrier.first_flight = None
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
        if self.path and self.dtls:
            handshake = self.dtls.next_deadline()
            timer = min(timer, self._carrier.next_deadline())
            timer = timer if handshake is None else min(timer, handshake)
        return timer

    def _writable(self, early: bool) -> "dtls.Connection":
        if self.dtls and (self.confidential or (early and self.early_writable)):
            return self.dtls
        raise StateError(f"cannot send: {self.reason or 'the transport is not connected'}")

    def _writable_srtp(self, early: bool) -> Srtp:
        self._writable(early)
        if srtp := self.srtp:
            return srtp
        raise StateError("the peer did not negotiate SRTP")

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
        established = self.connected and connection.connected
        if payloads and established and not control and pair and pair is self.path and pair.proven:
            pair.heard = now
            self._events.extend(map(DataReceived, payloads))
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
        if (srtp := self.srtp) is None:
            return False
        packet = srtp.unprotect_rtp(data) if kind is Kind.RTP else srtp.unprotect_rtcp(data)
        if packet is None:
            return False
        self.on_traffic(pair, now)
        self._events.append(RtpReceived(packet) if kind is Kind.RTP else RtcpReceived(packet))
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
