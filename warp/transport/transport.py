"""ICE, SPED, DTLS and SRTP joined into one secure path, sans-IO.

Drive it like every layer here. After `receive`, `handle_timeout` or any method that sends:

1. call `poll_event` until it gives None, and act on the events;
2. call `poll_transmit` until it gives None, and send the datagrams;
3. call `handle_timeout` at `next_deadline`. Calling it early is harmless.

Datagrams are built when they are polled, so that a check carries the current flight.
"""

import math
import os
from collections import deque
from collections.abc import Callable

from warp import dtls, sped
from warp.config import Config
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
from warp.stun import Message
from warp.transport.carrier import Carrier
from warp.wire import Address, Datagram, DecodeError, Entropy, Kind, classify

__all__ = ["HANG_UP", "Transport"]

HANG_UP = Reason("closed", "this side closed the call", error=False)

_MAX_HELD = 64
"""Datagrams kept that came too soon: DTLS before the answer, SRTP before the peer is verified."""
_MAX_HELD_SIZE = 2048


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
        self.reason: Reason | None = None
        """Why the transport closed, once it has."""
        self.dropped = 0
        """Datagrams that were not understood or not authentic."""
        self._entropy = entropy
        self._keylog = keylog
        credentials = credentials or IceCredentials.generate(entropy)
        self._ice = Generations(credentials, config.ice, config.mtu, self.rtt, entropy)
        self._carrier: Carrier | None = None
        self._unanswered_sped = sped.Sped() if config.sped else None
        self._srtp: Srtp | None = None
        self._held: list[tuple[bytes, Pair]] = []
        self._verified = False
        self._early_allowed = config.early_data
        self._undelivered: list[bytes] = []
        self._events: deque[TransportEvent] = deque()
        self._busy = True
        """Whether anything but queued data may be waiting to be sent."""
        self._timer = math.inf

    @property
    def local(self) -> TransportParameters:
        """What the peer needs to know of this side."""
        return TransportParameters(
            ice=self._ice.current.credentials,
            fingerprints=(self.certificate.fingerprint(),),
            lite=self.config.ice.lite,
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
        return bool(self._carrier and self._carrier.sped and self._carrier.sped.peer_supports)

    @property
    def early_writable(self) -> bool:
        """Whether `early=True` sends are possible although the peer is not yet verified."""
        early = self._early_allowed and self.dtls and self.dtls.early_writable
        return bool(early) and not self.connected and self.reason is None

    @property
    def has_srtp(self) -> bool:
        """Whether the handshake has yielded SRTP keys."""
        return (self._srtp or self._make_srtp()) is not None

    @property
    def ready(self) -> bool:
        """Whether there is a path and nothing queued, so that what is sent next leaves at once."""
        return self.path is not None and self._carrier is not None and not self._carrier.outbox

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        self._ice.add_local_candidate(candidate, now)
        self._busy = True

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """Add a trickled candidate. One with an mDNS name must be resolved first."""
        self._ice.current.add_remote_candidate(candidate, now)
        self._busy = True

    def start(
        self, remote: TransportParameters, *, controlling: bool, dtls_client: bool, now: float
    ) -> None:
        """Begin ICE and DTLS. SPED is used if `remote` has its option and this side wants it."""
        if self.dtls or self.reason:
            raise StateError("the transport has already started")
        self._ice.start(remote, controlling, now)
        self._ice.current.eager = remote.lite
        embedding = self._unanswered_sped if remote.sped else None
        self._unanswered_sped = None
        self._ice.current.aggressive = not (remote.lite or embedding)
        mtu = self.config.mtu
        if embedding:
            username = f"{remote.ice.ufrag}:{self._ice.current.credentials.ufrag}"
            mtu = sped.dtls_mtu(mtu, None if self.config.ice.lite else username)
        self.dtls = dtls.Connection(
            is_client=dtls_client,
            certificate=self.certificate,
            fingerprints=remote.fingerprints,
            config=self.config.dtls,
            mtu=mtu,
            rtt=self.rtt,
            entropy=self._entropy,
            keylog=self._keylog,
        )
        self._carrier = Carrier(self.config, self.dtls, embedding)
        self._release_held(now)
        self._update()

    def restart_ice(self, credentials: IceCredentials | None = None) -> None:
        """Take new credentials. Data stays on the old path until a new one is valid."""
        self._ice.restart(credentials or IceCredentials.generate(self._entropy))

    def resume_ice(self, remote: TransportParameters, *, controlling: bool, now: float) -> None:
        """Take the peer's parameters from a later offer or answer, as after `restart_ice`."""
        self._ice.start(remote, controlling, now)
        self._busy = True

    def send_data(self, data: bytes, *, early: bool = False) -> None:
        """Send one DTLS record.

        With `early=True` a DTLS 1.3 server may send before the client's Finished. That reaches
        whoever sent the first hello: anyone with the ICE password, or anyone on the path.
        """
        connection, carrier = self._writable(early)
        self._busy |= carrier.send_data(connection.protect(data, early=early))

    def send_rtp(self, packet: bytes, *, early: bool = False) -> None:
        """Protect and send one RTP packet. `early` is as for `send_data`."""
        self._writable(early)[1].outbox.append(self._require_srtp().protect_rtp(packet))

    def send_rtcp(self, packet: bytes, *, early: bool = False) -> None:
        self._writable(early)[1].outbox.append(self._require_srtp().protect_rtcp(packet))

    def confirm_data(self) -> None:
        """Say that the peer has acknowledged data, which ends the repeats of the first records."""
        if self._carrier:
            self._carrier.confirm_data()

    def update_keys(self, now: float) -> None:
        """Start a DTLS 1.3 KeyUpdate. It also happens by itself before the AEAD's limit."""
        self._writable(early=False)[0].update_keys(now)
        self._busy = True

    def close(self, reason: Reason = HANG_UP) -> None:
        """Tell the peer and stop. Poll once more for the last datagrams."""
        if self.reason is None:
            if self.dtls:
                self.dtls.close()
            # What is queued may be SCTP's ABORT, without which an error looks like a hang-up.
            self._finish(reason, flush=True)

    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> bool:
        """Take a datagram. Returns whether it was recognised as belonging to this transport."""
        if self.reason:
            return False
        kind = classify(data)
        if kind is Kind.STUN:
            accepted = self._receive_stun(data, remote, local, now)
        else:
            pair = self.path
            if pair is None or pair.remote != remote or pair.local != local:
                pair = self._ice.find_pair(local, remote)
            if pair is None:
                accepted = False
            elif kind is Kind.DTLS:
                accepted = self._receive_bare(data, pair, now)
            else:
                accepted = self._receive_media(data, kind, pair, now)
        if not accepted:
            self.dropped += 1
        return accepted

    def settled(self) -> tuple[Pair, Srtp] | None:
        """The path and keys, while media may go by them directly: nothing else waits its turn.

        A transport stays busy until it is connected on a proven path, so no credit is owed.
        """
        path, srtp, carrier = self.path, self._srtp, self._carrier
        if self._busy or self._events or not (path and srtp and carrier) or carrier.outbox:
            return None
        return path, srtp

    def poll_event(self) -> TransportEvent | None:
        return self._events.popleft() if self._events else None

    def poll_transmit(self, now: float) -> Datagram | None:
        carrier, path = self._carrier, self.path
        if not self._busy and now < self._timer:
            # An established call's only work, so it is kept short.
            if carrier and path and carrier.outbox:
                return Datagram(now, path.local, path.remote, carrier.outbox.popleft())
            return None
        if carrier and (path or (carrier.sped and self._ice.current.pairs)):
            carrier.collect(now)
        embed = carrier.embed if carrier else self._embed_before_answer
        if check := self._ice.poll_transmit(now, embed):
            return check
        if carrier and path and (payload := carrier.poll_transmit(path, now)):
            return Datagram(now, path.local, path.remote, payload)
        starved = carrier and carrier.starved
        if starved and path and (check := self._ice.current.challenge(path, now, embed)):
            return check
        self._busy = not (self.connected and path and path.proven and carrier and carrier.idle)
        if not self._busy:
            self._timer = self._earliest_timer()
        return None

    def next_deadline(self) -> float | None:
        timer = self._earliest_timer() if self._busy else self._timer
        return None if timer == math.inf else timer

    def handle_timeout(self, now: float) -> None:
        if self.reason or (not self._busy and now < self._timer):
            return
        self._ice.handle_timeout(now)
        if self.dtls and self.path:
            self.dtls.handle_timeout(now)
        self._update()

    def _earliest_timer(self) -> float:
        if self.reason:
            return math.inf
        timer = self._ice.next_deadline()
        # Until there is a path, checks carry the flight and DTLS's timer has nothing to add.
        if self.path and self.dtls and self._carrier:
            handshake = self.dtls.next_deadline()
            timer = min(timer, self._carrier.next_deadline())
            timer = timer if handshake is None else min(timer, handshake)
        return timer

    def _writable(self, early: bool) -> tuple["dtls.Connection", Carrier]:
        if self.dtls and self._carrier and (self.connected or (early and self.early_writable)):
            return self.dtls, self._carrier
        raise StateError(f"cannot send: {self.reason or 'the transport is not connected'}")

    def _require_srtp(self) -> Srtp:
        if srtp := self._srtp or self._make_srtp():
            return srtp
        raise StateError("the peer did not negotiate SRTP")

    def _make_srtp(self) -> Srtp | None:
        if self.dtls and (keys := self.dtls.srtp_keys()):
            self._srtp = Srtp(keys.profile, keys.local, keys.remote)
        return self._srtp

    def _receive_stun(self, data: bytes, remote: Address, local: Address, now: float) -> bool:
        try:
            message = Message.decode(data)
        except DecodeError:
            return False
        self._busy = True
        pair = self._ice.receive(message, len(data), remote, local, now)
        if pair and self._carrier:
            if datagram := self._carrier.on_stun(message, pair):
                self._receive_dtls(datagram, None, now)
        elif pair and self._unanswered_sped:
            datagram = self._unanswered_sped.incoming(message.attributes)
            if datagram:
                self._hold(datagram, pair)
        self._update()
        if self._held and self.connected:
            self._release_held(now)
        return pair is not None

    def _embed_before_answer(self, message: Message, pair: Pair, room: int, now: float) -> bool:
        """Acknowledge what is held, but only to a peer that has shown that it uses SPED."""
        if self._unanswered_sped and self._unanswered_sped.peer_supports:
            message.attributes.update(self._unanswered_sped.outgoing(0))
        return False

    def _receive_bare(self, data: bytes, pair: Pair, now: float) -> bool:
        if not pair.proven:
            pair.earn(len(data))
        if self.config.early_data_needs_password and not self.early_writable:
            self._early_allowed = False
        return self._receive_dtls(data, pair, now) if self.dtls else self._hold(data, pair)

    def _receive_dtls(self, data: bytes, pair: Pair | None, now: float) -> bool:
        """`pair` is None for an embedded datagram, which says nothing new about its path."""
        connection, carrier = self.dtls, self._carrier
        assert connection and carrier
        accepted, authenticated = connection.accepted, connection.authenticated
        payloads = connection.receive(data, now)
        if pair and connection.authenticated != authenticated:
            # Anyone can get handshake keys at one address, and use them in the name of another.
            lite = self.config.ice.lite
            if connection.connected or not lite or len(self._ice.current.pairs) == 1:
                self._on_traffic(pair, now)
        if payloads and self.connected and connection.connected:
            self._events.extend(map(DataReceived, payloads))
            self._busy |= connection.authenticated - authenticated > len(payloads)
            return True
        progress = connection.accepted != accepted
        if pair and carrier.sped:
            carrier.sped.acknowledge(data)
        if progress and not self.connected:
            carrier.on_progress()
            if pair and self.config.ice.lite:
                # The response on the first path may be lost, and the peer speaking on another.
                self._ice.current.follow(pair, now)
        self._update(payloads)
        if self.connected:
            self._release_held(now)
        return progress

    def _receive_media(self, data: bytes, kind: Kind, pair: Pair, now: float) -> bool:
        if kind is not Kind.RTP and kind is not Kind.RTCP:
            return False
        if not self.connected:
            pair.earn(len(data))
            return self._hold(data, pair)
        srtp = self._srtp or self._make_srtp()
        if srtp is None:
            return False
        packet = srtp.unprotect_rtp(data) if kind is Kind.RTP else srtp.unprotect_rtcp(data)
        if packet is None:
            return False
        self._on_traffic(pair, now)
        self._events.append(RtpReceived(packet) if kind is Kind.RTP else RtcpReceived(packet))
        return True

    def _on_traffic(self, pair: Pair, now: float) -> None:
        if pair is self.path and pair.proven:
            pair.heard = now
        else:
            self._ice.on_traffic(pair, now)
            self._update_path()
            self._busy = True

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
                self._receive_media(data, kind, pair, now)
            else:
                self._held.append((data, pair))

    def _update_path(self) -> None:
        old, new = self.path, self._ice.selected
        self.path = new
        if new and (old is None or (old.local, old.remote) != (new.local, new.remote)):
            self._events.append(PathSelected(new.local, new.remote))

    def _update(self, payloads: list[bytes] | None = None) -> None:
        """Turn what ICE and DTLS have learnt into events, with any data in its place among them."""
        self._busy = True
        if self.reason:
            return
        self._update_path()
        reason = self._ice.failure
        while self.dtls and (event := self.dtls.poll_event()):
            if isinstance(event, Closed):
                reason = event.reason
            elif isinstance(event, dtls.Connected):
                self._verified = True
                self._ice.current.eager = False
            elif self.early_writable:
                self._events.append(EarlyWritable())
        # The peer's checks can carry the whole handshake while none of ours is answered.
        if self._verified and self.path and not self.connected:
            self.connected = True
            self._events.append(Connected())
        self._undelivered += payloads or ()
        if self.connected:
            self._events.extend(map(DataReceived, self._undelivered))
        del self._undelivered[0 if self.connected else _MAX_HELD :]
        if reason:
            self._finish(reason, flush=not reason.error)

    def _finish(self, reason: Reason, *, flush: bool) -> None:
        self.reason = reason
        self.connected = False
        self._busy = True
        self._held = []
        self._ice.stop()
        if self._carrier:
            self._carrier.stop(flush=flush)
        if self._ice.failure:
            self.path = None  # RFC 7675 §5.1: nothing may be sent without consent.
        self._events.append(Closed(reason))
