"""The core of a call: a transport, and the data channels that run on it. It has no SDP or I/O.

`Session` adds offer and answer, and numbers the RTP streams. The aiortc class leaves both of those
to aiortc. Either one starts the transport and the data plane, and from then on the core passes
what the transport receives to SCTP, and what SCTP sends to the transport. Media does not pass
through here: see `warp.rtp.flow`.

A driver runs this loop, after a datagram, a timeout or any call by the application:

1. call `poll_event` until it returns None, and act on the events;
2. call `poll_transmit` until it returns None, and send the datagrams;
3. call `receive` for each datagram that arrives, and `handle_timeout` at `next_deadline`.

SCTP is asked for packets only when the transport could send them at once. That lets one packet
carry several messages and an acknowledgement, and it starts SCTP's timers at the right moment.
"""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from warp import dtls
from warp.channels import Channel
from warp.config import Config
from warp.events import (
    Connected,
    EarlyWritable,
    MessageReceived,
    PathSelected,
    SessionEvent,
    Uncrowded,
)
from warp.parameters import Candidate, Identity
from warp.reason import Closed, Reason, StateError
from warp.rtt import RttEstimator
from warp.session.data import DataPlane, Phase
from warp.session.early import mark_early
from warp.transport import HANG_UP, Transport
from warp.wire import FIRST_DTLS, FIRST_SRTP, Address, Datagram, Entropy

_MILESTONES: dict[type, str] = {
    PathSelected: "path",
    EarlyWritable: "early",
    Connected: "connected",
}


@dataclass(frozen=True, slots=True)
class Features:
    """The optimisations that a call really uses. They are final once it is connected."""

    sped: bool
    """The DTLS handshake travelled inside ICE checks."""
    snap: bool
    """SCTP's handshake was replaced by `a=sctp-init`."""
    dtls_version: str | None
    """`"1.3"` or `"1.2"`, once the hellos have agreed on one."""
    group: str | None
    """The key exchange, such as `"X25519"`."""
    post_quantum: bool
    """The key exchange includes ML-KEM."""
    psk: bool = False
    """A pre-shared key took the place of the certificates."""
    zero_rtt: bool = False
    """The server accepted what the client sent with its hello."""


class Core:
    """A transport with its data channels. A subclass decides what the end of SCTP means."""

    def __init__(
        self,
        config: Config,
        identity: Identity,
        *,
        certificate: dtls.Certificate | None = None,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
        keylog: Callable[[str], None] | None = None,
    ) -> None:
        self.transport = Transport(
            config,
            certificate=certificate,
            credentials=identity.ice,
            rtt=rtt,
            entropy=entropy,
            keylog=keylog,
        )
        """The call's ICE, DTLS and SRTP."""
        self.milestones: dict[str, float] = {}
        """The times at which these first happened: `negotiated`, `path`, `early`, `connected`,
        `message` (received) and `media` (received)."""
        self.crowded = False
        """Whether the channels together have queued over half of `send_buffer`. A sender that
        waits for `Uncrowded` never overflows it."""
        self._flow = self.transport._flow
        self._data = DataPlane(self.transport, identity, entropy)
        self._events: deque[SessionEvent] = deque()
        self._reason: Reason | None = None
        self._bytes_sent = self._bytes_received = 0
        """Of the datagrams that the flow does not count."""

    @property
    def ufrags(self) -> tuple[str, ...]:
        """The local ufrags to which checks are answered. There are two during an ICE restart."""
        return self.transport.ufrags

    @property
    def reason(self) -> Reason | None:
        """Why the call ended, once it has."""
        return self._reason or self.transport.reason

    @property
    def undelivered(self) -> int:
        """How many messages of reliable channels the peer has not acknowledged. After the end,
        these are the messages that may be lost."""
        return self._data.association.undelivered if self._data.used else 0

    @property
    def features(self) -> Features:
        """The optimisations that the call really uses."""
        connection = self.transport.dtls
        return Features(
            sped=self.transport.sped,
            snap=self._data.snap,
            dtls_version=connection.version if connection else None,
            group=connection.group if connection else None,
            post_quantum=bool(connection and connection.post_quantum),
            psk=bool(connection and connection.psk_identity),
            zero_rtt=bool(connection and connection.early_data_accepted),
        )

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        """Add an address from which this side can send and receive."""
        self.transport.add_local_candidate(candidate, now)

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """Add a candidate that the peer has trickled. Resolve an mDNS name first."""
        self.transport.add_remote_candidate(candidate, now)

    def send(
        self, channel: Channel, message: str | bytes, now: float, *, early: bool = False
    ) -> bool:
        """Queue a message, which leaves once the peer is verified. Returns False, and queues
        nothing, if the channel or the call is closing.

        With `early=True` a server sends it a round trip sooner, to a peer that could be anyone. A
        client with a PSK sends it with its hello, if it is queued before the first poll.
        """
        if self.transport.reason:
            raise self._ended()
        data = self._data
        accepted = data.send(channel, message, now, early)
        self.crowded = self.crowded or data.is_crowded()
        return accepted

    def close_channel(self, channel: Channel) -> None:
        """Close a channel once what is queued on it has been delivered."""
        self._data.close(channel)

    def set_backlog(self, size: int) -> None:
        """Say how many bytes of messages the application has yet to read. They are taken out of
        the receive window, which slows the peer down."""
        self._data.set_backlog(size)

    def set_acknowledging(self, on: bool) -> None:
        """Turn acknowledgements on or off. While they are off, messages are received but the
        peer is not told that they arrived."""
        self._data.set_acknowledging(on)

    def shutdown(self, now: float) -> None:
        """Close once the peer has all the messages sent so far. To stop waiting, call `close`."""
        if not self._data.shutdown():
            self.close(now)

    def close(self, now: float, reason: Reason = HANG_UP) -> None:
        """Close at once. Poll once more for the datagrams that tell the peer.

        If that leaves messages undelivered, both sides get an error: here it is `undelivered`.
        """
        if self._data.running or self.transport.dtls is None:
            reason = self._data.hang_up(reason, now)
            self._take_channel_events()
        self.transport.close(reason)
        self._take_transport_events(now)

    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> bool:
        """Take a datagram. Returns whether it was recognised as belonging to this call."""
        accepted = self.transport.receive(data, remote, local, now)
        if data < FIRST_SRTP:
            self._bytes_received += len(data)
            if accepted and data < FIRST_DTLS:
                self._data.on_stun(now)
        self._take_transport_events(now)
        return accepted

    def poll_event(self) -> SessionEvent | None:
        """The next event, or None if there is none."""
        if not self._events and self._data.has_events():
            self._take_channel_events()
        return self._events.popleft() if self._events else None

    def poll_transmit(self, now: float) -> Datagram | None:
        """The next datagram to send, or None if there is none."""
        transport, data = self.transport, self._data
        if transport._first_flight:
            data.transmit_first(transport._first_flight, now)
        datagram = transport.poll_transmit(now)
        if datagram is None and data.has_work and (self._flow.path or transport.ready):
            sent = data.transmit(now)
            if self.crowded or data.has_events():
                self._take_channel_events()
            if sent and not self._flow.flush():
                datagram = transport.poll_transmit(now)
        if datagram:
            self._bytes_sent += len(datagram.payload)
        return datagram

    def next_deadline(self) -> float | None:
        """When to call `handle_timeout`, or None if no timer runs."""
        deadline = self.transport.next_deadline()
        due = self._data.deadline
        return due if deadline is not None and due < deadline else deadline

    def handle_timeout(self, now: float) -> None:
        """Run the timers that are due. Calling it early is harmless."""
        self.transport.handle_timeout(now)
        self._data.handle_timeout(now)
        self._take_transport_events(now)

    def _ended(self) -> StateError:
        return StateError(f"the call has ended ({self.reason})")

    def _take_transport_events(self, now: float) -> None:
        events = self.transport._events
        while events:
            event = events.popleft()
            if isinstance(event, bytes):
                self._receive_sctp(event, now)
                continue
            if isinstance(event, Closed):
                self._take_channel_events()
                self._reason = self._data.explain(event.reason)
                event = Closed(self._reason)
                self._data.stop()
            elif milestone := _MILESTONES.get(type(event)):
                self._take_channel_events()
                repeated = milestone in self.milestones
                self._data.on_transport_change(repeated, now)
                if repeated and type(event) is Connected:
                    continue
                self.milestones.setdefault(milestone, now)
            self._events.append(event)  # type: ignore[arg-type]  # The flow's readers chose it.

    def _receive_sctp(self, packet: bytes, now: float) -> None:
        self._data.receive(packet, now)
        if "message" not in self.milestones:
            self._take_channel_events()
            if any(isinstance(event, MessageReceived) for event in self._events):
                self.milestones["message"] = now

    def _take_channel_events(self) -> None:
        data, phase = self._data, self._data.phase
        while data.has_events() and (event := data.channels.poll_event()) is not None:
            if type(event) is Closed:
                data.on_closed()
                self._on_sctp_closed(event.reason, phase)
            elif "connected" not in self.milestones and type(event) is MessageReceived:
                self._events.append(MessageReceived(event.channel, mark_early(event.message)))
            else:
                self._events.append(event)
        if self.crowded and not data.is_crowded() and not self.transport.reason:
            self.crowded = False
            self._events.append(Uncrowded())

    def _on_sctp_closed(self, reason: Reason, phase: Phase) -> None:
        """Decide whether the call outlives its association, which ended in that `phase`."""
        raise NotImplementedError
