"""A call's data plane: one SCTP association, its channels and its timer, on a `Transport`.

The core passes on what the transport receives, calls `transmit` when the transport could send at
once, and takes the events.

    NEW --start--> OPENING --first SACK--> OPEN --shutdown--> CLOSING --> CLOSED

Channels may be opened and messages queued while it is NEW. While it is OPENING, the transport
repeats the first data at the pace of checks. Any phase can go straight to CLOSED.
"""

import math
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from warp.channels import Channel, Channels
from warp.negotiation import DataAgreement
from warp.parameters import Identity
from warp.reason import Closed, Reason
from warp.sctp import Association, Init
from warp.transport import Transport
from warp.transport.first_flight import FirstFlight
from warp.wire import Entropy

REJECTED = Reason("data-rejected", "the data section was rejected", remote=True)

_REPLACED = Reason(
    "sctp-replaced", "the peer replaced its association while messages were under way", remote=True
)
_SETTLED = 0.05
"""Seconds after which a message that a browser has acknowledged has reached its page."""
_RECORD_OVERHEAD = 37
"""DTLS 1.2's header, explicit nonce and tag: the most that any of our suites adds."""


class Phase(Enum):
    NEW = auto()
    OPENING = auto()
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()


# Looking up a member of an enum costs as much as a call.
_NEW, _OPENING, _OPEN, _CLOSING, _CLOSED = Phase


class DataPlane:
    """The association is made when it is first needed, so a call with media alone has none."""

    def __init__(self, transport: Transport, identity: Identity, entropy: Entropy) -> None:
        self.phase = _NEW
        self.has_work = False
        """Whether anything has happened since `transmit`, so that polling may find something."""
        self.deadline = math.inf
        """When to call `handle_timeout`."""
        self.now = 0.0
        """The time of the latest input."""
        self.used: Association | None = None
        """The association, if anything has needed one."""
        self._channels: Channels | None = None
        self._transport = transport
        self._mtu = transport.config.mtu
        self._identity = identity
        self._agreement: DataAgreement | None = None
        self._entropy = entropy
        self._heard = -math.inf
        self._expected_progress: tuple[int, int] | None = None
        """The `_progress` that shows the channels to have been quiet. Nothing equals (-1, -1)."""

    @property
    def association(self) -> Association:
        return self.used or self._new_association()

    @property
    def channels(self) -> Channels:
        if self._channels is None:
            self._channels = Channels(self.association)
        return self._channels

    @property
    def local_init(self) -> bytes:
        """The value of `a=sctp-init`. Reading it does not make the association."""
        identity, window = self._identity, self._transport.config.sctp.window
        return Init(identity.sctp_tag, identity.sctp_tsn, window).encode()

    @property
    def snap(self) -> bool:
        return self._agreement is not None and self._agreement.remote_init is not None

    @property
    def running(self) -> bool:
        return self.phase is not _NEW and self.phase is not _CLOSED

    def is_crowded(self) -> bool:
        used = self.used
        return used is not None and 2 * used._outbox.size > used.config.send_buffer

    @property
    def unacknowledged(self) -> int:
        """Bytes of messages that are queued or in flight."""
        return self.association.unacknowledged if self.used else 0

    def count_held(self) -> int:
        """Bytes of messages that are kept in either direction."""
        if (association := self.used) is None or self._channels is None:
            return 0
        return association.unacknowledged + association._reassembly.held + self._channels._held.size

    @property
    def unopened(self) -> Collection[int]:
        """The ids on which the peer has sent, although no such channel is open here."""
        return self.channels._held if self.used else ()

    def start(self, agreement: DataAgreement, *, dtls_client: bool, now: float) -> None:
        self._agreement = agreement
        self._start_association(agreement, now)
        self.channels.start(dtls_client=dtls_client)

    def _new_association(self) -> Association:
        config, identity = self._transport.config, self._identity
        self.used = Association(
            config.sctp,
            tag=identity.sctp_tag,
            tsn=identity.sctp_tsn,
            mtu=config.mtu - _RECORD_OVERHEAD,
            rtt=self._transport.rtt,
            entropy=self._entropy,
        )
        return self.used

    def _start_association(self, agreement: DataAgreement, now: float) -> None:
        self.association.start(
            now,
            remote_init=agreement.remote_init,
            local_port=agreement.local_port,
            remote_port=agreement.remote_port,
            max_message_size=agreement.max_message_size,
        )
        self.phase, self.has_work = _OPENING, True

    def open(self, label: str, **options: Any) -> Channel:
        """Takes the options of `Channels.open`."""
        self.has_work = True
        return self.channels.open(label, **options)

    def close(self, channel: Channel) -> None:
        self.has_work = True
        self.channels.close(channel)

    def send(self, channel: Channel, message: str | bytes, now: float, early: bool) -> bool:
        self.has_work = True
        return self.channels.send(channel, message, now, early=early)

    def set_backlog(self, size: int) -> None:
        if size or self.used:
            self.has_work = True
            self.channels.set_backlog(size)

    def set_acknowledging(self, on: bool) -> None:
        self.association.acknowledging, self.has_work = on, True

    def open_ahead(self) -> None:
        """Report channels as open before SCTP's handshake ends. An application that waits for
        that then has its first messages ready for COOKIE-ECHO."""
        if self.running and not self.channels._established:
            self.has_work = True
            self.channels._on_established()

    def shutdown(self) -> bool:
        """Close once the peer has every message. Returns False if there is nothing to wait for."""
        if not self.running:
            return False
        association = self.association
        if not (association._pending or (association.established and self._transport.confidential)):
            return False
        association.shutdown()
        self.phase, self.has_work = _CLOSING, True
        return True

    def hang_up(self, reason: Reason, now: float) -> Reason:
        """Send what may still leave. Returns `reason`, made an error if messages are cut off."""
        if (association := self.used) is None or self.phase is _CLOSED:
            return reason
        if self._transport.confidential:
            association.acknowledge()
            self.transmit(now)
        judged = association._judge(reason)
        if judged.error:
            # The application's own words may be private, so the peer gets only the code.
            association._end(judged, judged.code)
            self.now, self.has_work = now, True
        return judged

    def reject(self) -> None:
        """An answer has no use for the data section (RFC 8841 §10.4). If there has been no
        association, a later offer may try again with new channels."""
        if self.running:
            self.association._end(REJECTED)
        elif self.used:
            self.association._discard()
            self.channels._fail(REJECTED)
        self.has_work = True

    def explain(self, reason: Reason) -> Reason:
        """Why the call ended, given why its transport did: SCTP knows what that cut off."""
        if self.phase is _NEW or not reason.remote:
            return reason
        own = self.association.reason
        if own and own.error and own is not REJECTED:
            return own
        return self.association._judge(reason)

    def stop(self) -> None:
        """The transport has closed."""
        self.phase, self.deadline = _CLOSED, math.inf

    def on_transport_change(self, new_path: bool, now: float) -> None:
        """The transport may be able to send more than before, or has moved to another path."""
        self.has_work = True
        if new_path and self.running:
            self.association.on_path_change(now)

    def on_stun(self, now: float) -> None:
        """The transport has taken a STUN message. If that shows the path to work, SCTP need not
        sit out its back-off, which alone would fit only six tries into its time limit."""
        path = self._transport.path
        if self.deadline < math.inf and path and path.proven and path.heard == now:
            self.association.on_path_alive(now)
            self.deadline = min(self.deadline, self.association.next_deadline() or math.inf)

    def receive(self, packet: bytes, now: float) -> None:
        association = self.used
        if association is None or (self.phase is not _OPEN and not self.running):
            return
        self.now, self._heard, self.has_work = now, now, True
        if self._transport._new_dtls:
            quiet = self._progress == self._expected_progress
            association.receive(packet, now)
            if association.reason:
                self._replace_association(now, quiet)
        else:
            association.receive(packet, now)
        if self.phase is not _OPEN and self.association.acknowledged:
            self._transport.confirm_data()
            if self.phase is _OPENING:
                self.phase = _OPEN

    def expect_new_association(self, now: float) -> None:
        """The peer may be about to replace DTLS and SCTP."""
        self._expected_progress = self._progress if now - self._heard > _SETTLED else (-1, -1)

    @property
    def _progress(self) -> tuple[int, int] | None:
        """The TSNs that have been acknowledged in each direction."""
        if not (self.used and self.used.established):
            return None
        return self.used._sender.cumulative, self.used._receiver.cumulative

    def _replace_association(self, now: float, quiet: bool) -> None:
        """When libwebrtc replaces DTLS it also aborts SCTP, and keeps its channels for a new
        association. If the abort has cut anything off, the call ends with that error instead.

        It also ends unless the channels have been `quiet` since just before the answer. As it
        switches, libwebrtc drops messages that it has acknowledged.
        """
        old, expected = self.association, self._transport._new_dtls
        assert old.reason and expected and self._agreement
        if now > expected[1] or self.phase is _CLOSING:
            return
        if not (quiet or old.reason.error):
            old.reason, old._events[-1] = _REPLACED, Closed(_REPLACED)
        if old.reason.error:
            self._transport.close(old.reason)  # Otherwise the page's channels would look open.
            return
        self.channels._move_to(self._new_association())
        self._start_association(self._agreement, now)
        self._mtu = self._transport.config.mtu
        self._expected_progress = self._progress

    def handle_timeout(self, now: float) -> None:
        if now >= self.deadline:
            self.now, self.has_work, self.deadline = now, True, math.inf
            self.association.handle_timeout(now)

    def transmit(self, now: float) -> bool:
        """Hand the transport all that SCTP may send. Returns whether there was anything.

        SCTP starts its timers here, so wait until the transport is `ready`.
        """
        transport = self._transport
        early = not (transport._flow.path or transport.confidential)
        may_init = early and self.running and transport._init_writable
        if may_init and (init := self.association.poll_init(now)):
            transport._send_init(init)
            return True
        if early and not transport.early_writable:
            return False
        self.has_work = sent = False
        if (association := self.used) and (self.phase is _OPEN or self.running):
            if self.phase is not _OPEN:
                self._follow_handshake()
            while packet := association.poll_transmit(now, early=early):
                transport.send_data(packet, early=early)
                sent = True
            deadline = association.next_deadline()
            self.deadline = math.inf if deadline is None else deadline
        return sent

    def _follow_handshake(self) -> None:
        transport = self._transport
        if transport.mtu < self._mtu:
            self._mtu = transport.mtu
            self.association.narrow(self._mtu - _RECORD_OVERHEAD)
        if self.association._retrying:
            # werift answers SCTP although it lacks DTLS 1.2's last flight, and then breaks.
            transport._repeat_final()

    def transmit_first(self, first: FirstFlight, now: float) -> None:
        """Put a client's early messages beside its hello. It takes SNAP."""
        while self.running and first.room:
            if (packet := self.association.poll_early(first.room, now)) is None:
                break
            first.add(packet)

    def has_events(self) -> bool:
        """Whether to poll `channels`. Ask after `transmit` too, which can drain a channel."""
        channels = self._channels
        if channels is None or self.phase is _CLOSED:
            return False
        return len(channels._association._events) > 0 or len(channels._events) > 0

    def on_closed(self) -> None:
        """`channels` has reported the end of the association."""
        if self._transport.confidential:
            self.transmit(self.now)  # Its last packet: an ABORT or a SHUTDOWN-COMPLETE.
        self.stop()
