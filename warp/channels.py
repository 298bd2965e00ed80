"""Data channels on an SCTP association: pre-negotiated, or opened by DCEP (RFC 8831, RFC 8832)."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from warp.reason import Closed, Reason, StateError
from warp.sctp import (
    Association,
    Drained,
    Established,
    IncomingReset,
    Message,
    Outgoing,
    OutgoingReset,
    Restarted,
    Stream,
    dcep,
)
from warp.sctp.held import Held, Item, Reset
from warp.wire import DecodeError

__all__ = [
    "Channel",
    "ChannelClosed",
    "ChannelDrained",
    "ChannelEvent",
    "ChannelOpened",
    "Channels",
    "MessageReceived",
]

MAX_ID = 65534
MAX_NAMES = 1 << 20
"""Characters in the labels and protocols of all the channels that the peer has open."""
MAX_HELD_RESETS = 8
"""Of one stream, behind its held messages. Each costs another pass over those."""

_FILLER = 1022, dcep.EMPTY_STRING
"""The browser module sends these to draw SACKs. No channel is opened for them."""
_UNASSIGNED = -1
_REFUSED = Reason("channel-refused", "the peer refused the channel", remote=True)
_NO_STREAM = Reason("channel-refused", "the peer has no stream with the channel's id", remote=True)
_RESTARTED = Reason("sctp-restart", "the peer restarted SCTP", remote=True)


class Channel:
    """A data channel, opened by either side. Only `buffered_low` may be set."""

    __slots__ = (
        "_closed_here",
        "_opening",
        "_reset_out",
        "_stream",
        "label",
        "local",
        "max_lifetime",
        "max_retransmits",
        "negotiated",
        "ordered",
        "protocol",
        "reason",
        "state",
    )

    def __init__(self, id: int, options: dcep.Open, *, negotiated: bool, local: bool) -> None:
        self.label = options.label
        """The name that the channel was opened with."""
        self.protocol = options.protocol
        """The subprotocol that the channel was opened with."""
        self.ordered = options.ordered
        """Whether messages arrive in the order in which they were sent."""
        self.max_retransmits = options.max_retransmits
        """How often a lost message is sent again, or None for no limit."""
        self.max_lifetime = options.max_lifetime
        """The seconds after which an unacknowledged message is given up, or None for no limit."""
        self.negotiated = negotiated
        """Whether both sides opened it by its id, without DCEP."""
        self.local = local
        """Whether we opened it."""
        self.state: Literal["connecting", "open", "closing", "closed"] = "connecting"
        """Whether it is connecting, open, closing or closed."""
        self.reason: Reason | None = None
        """Why it closed, unless either side simply closed this channel."""
        self._stream = Stream(id)
        self._opening: Outgoing | None = None
        """Our DATA_CHANNEL_OPEN, until the peer is heard on the channel."""
        self._closed_here = self._reset_out = False

    def __repr__(self) -> str:
        return f"<Channel {self.id} {self.label!r} {self.state}>"

    @property
    def id(self) -> int | None:
        """Its stream's number, or None until the DTLS role is known."""
        return None if self._stream.id == _UNASSIGNED else self._stream.id

    @property
    def buffered_amount(self) -> int:
        """Bytes of messages that have not been sent once."""
        return self._stream.buffered

    @property
    def undelivered(self) -> int:
        """Reliable messages that the peer has not acknowledged. It keeps its value at the end."""
        return self._stream.undelivered

    @property
    def buffered_low(self) -> int:
        """`ChannelDrained` comes when `buffered_amount` falls to this."""
        return self._stream.low

    @buffered_low.setter
    def buffered_low(self, size: int) -> None:
        self._stream.low = size


@dataclass(slots=True)
class ChannelOpened:
    """A channel, ours or the peer's, is usable."""

    channel: Channel
    """The channel that has opened."""


@dataclass(slots=True)
class MessageReceived:
    """A message has arrived on a data channel."""

    channel: Channel
    """The channel that it came on."""
    message: str | bytes
    """The whole message."""


@dataclass(slots=True)
class ChannelDrained:
    """The channel's `buffered_amount` has fallen to its `buffered_low`."""

    channel: Channel
    """The channel that has room again."""


@dataclass(slots=True)
class ChannelClosed:
    """A data channel has closed. Its `reason` says why, unless it was simply closed."""

    channel: Channel
    """The channel that has closed."""


ChannelEvent = ChannelOpened | MessageReceived | ChannelDrained | ChannelClosed | Closed


class Channels:
    """The data channels of an association. It takes over the association's events, while packets
    and timers stay with the association."""

    def __init__(self, association: Association) -> None:
        self._association = association
        self._channels: dict[int, Channel] = {}
        self._receiving: set[int] = set()
        """The ids of the channels whose stream the peer has not reset."""
        association._receiving = self._receiving
        self._unassigned: dict[Channel, None] = {}
        self._events: deque[ChannelEvent] = deque()
        self._held = Held()
        self._refused: set[Channel] = set()
        """Stand-ins, unseen by the application, that keep an id while its stream is reset."""
        self._next_id: int | None = None
        self._backlog = self._names = 0
        self._established = False

    def __contains__(self, id: int) -> bool:
        """Whether that id is in use, which it is until its stream has been reset both ways."""
        return id in self._channels

    def start(self, *, dtls_client: bool) -> None:
        """The DTLS client opens even streams, and the server odd ones (RFC 8832 §6).

        Call it before the association is first polled.
        """
        if self._next_id is not None:
            raise StateError("the channels have already started")
        self._next_id = 0 if dtls_client else 1
        for channel in self._unassigned:
            channel._stream.id = self._free_id()
            self._add(channel)
        self._unassigned.clear()

    def open(
        self,
        label: str = "",
        *,
        id: int | None = None,
        ordered: bool = True,
        max_retransmits: int | None = None,
        max_lifetime: float | None = None,
        protocol: str = "",
        announce: bool = False,
    ) -> Channel:
        """Open a channel. With an `id` it is pre-negotiated, unless `announce` asks for DCEP.

        Messages may follow at once.
        """
        options = dcep.Open(label, protocol, ordered, max_retransmits, max_lifetime)
        check_options(options, id)
        if self._association.reason:
            raise StateError(f"the association has ended ({self._association.reason})")
        negotiated = id is not None and not announce
        if id is None:
            id = _UNASSIGNED if self._next_id is None else self._free_id()
        holder = self._channels.get(id)
        if holder and not (negotiated and holder in self._refused and id not in self._receiving):
            raise ValueError(f"channel {id} is in use")
        channel = Channel(id, options, negotiated=negotiated, local=True)
        if not negotiated:
            channel._opening = Outgoing(channel._stream, dcep.DCEP, options.encode(), counted=False)
            self._association.send(channel._opening)
        if holder:
            self._take_over(holder, channel)
        elif id == _UNASSIGNED:
            self._unassigned[channel] = None
        else:
            self._add(channel)
        return channel

    def send(
        self, channel: Channel, message: str | bytes, now: float, *, early: bool = False
    ) -> bool:
        """Queue a message. Returns False if the channel or the association is closing."""
        if channel._closed_here:
            raise StateError(f"channel {channel.label!r} has been closed")
        if isinstance(message, str):
            data, protocol = message.encode(), dcep.STRING if message else dcep.EMPTY_STRING
        else:
            data = message if type(message) is bytes else memoryview(message).tobytes()
            protocol = dcep.BINARY if data else dcep.EMPTY_BINARY
        if channel.state in ("closing", "closed"):
            return False
        # An empty message is sent as one byte (RFC 8831 §6.6).
        outgoing = Outgoing(channel._stream, protocol, data or b"\0")
        # That byte is not counted as buffered, but its delivery is still tracked.
        outgoing.early, outgoing.counted = early, len(data) > 0
        if opening := channel._opening:
            # Nothing may overtake the OPEN (RFC 8832 §6).
            opening.early |= early
        else:
            outgoing.ordered = channel.ordered
        if channel.max_retransmits is not None:
            outgoing.retransmits = channel.max_retransmits
        elif channel.max_lifetime == 0:
            outgoing.retransmits = 0
        elif channel.max_lifetime is not None:
            outgoing.expires = now + channel.max_lifetime
        return self._association.send(outgoing)

    def close(self, channel: Channel) -> None:
        """Close a channel once what is queued on it has been delivered."""
        channel._closed_here = True
        self._begin_closing(channel)

    def _fail(self, reason: Reason) -> None:
        """Close every channel at once."""
        for channel in (*self._channels.values(), *self._unassigned):
            self._forget(channel, reason)
        self._unassigned.clear()
        self._held = Held()
        self.set_backlog(self._backlog)

    def set_backlog(self, size: int) -> None:
        """Say how many bytes of messages the application has yet to read, to slow the peer."""
        self._backlog = size
        self._association.set_backlog(size + self._held.size)

    def poll_event(self) -> ChannelEvent | None:
        """The next event, or None if there is none."""
        while not self._events:
            event = self._association.poll_event()
            if event is None:
                return None
            if isinstance(event, Message):
                self._on_message(event)
            elif isinstance(event, Drained):
                if channel := self._channels.get(event.stream):
                    return ChannelDrained(channel)
            elif isinstance(event, Established):
                self._on_established()
            elif isinstance(event, IncomingReset):
                for stream in event.streams or sorted(self._receiving):
                    self._on_incoming_reset(stream)
            elif isinstance(event, OutgoingReset):
                for stream in event.streams:
                    self._on_outgoing_reset(stream, event.performed)
            elif isinstance(event, Restarted):
                self._fail(_RESTARTED)
            else:
                self._fail(event.reason)
                self._events.append(event)
        return self._events.popleft()

    def _move_to(self, association: Association) -> None:
        """Keep the open channels, on a new association. The old one has just closed in order."""
        old = self._association
        while (event := old.poll_event()) and not isinstance(event, Closed):
            if isinstance(event, Message):
                self._on_message(event)
        self._association, association._receiving = association, self._receiving
        for channel in list(self._channels.values()):
            channel._stream.sequence, channel._stream.last_tsn = 0, -1
            if channel.state == "closing":
                self._forget(channel)
        self.set_backlog(self._backlog)

    def _on_established(self) -> None:
        announced, self._established = self._established, True
        for channel in list(self._channels.values()):
            if not announced or channel._stream.id >= self._association.streams:
                self._announce(channel)

    def _free_id(self) -> int:
        """Ids go round, so that one is reused as late as possible."""
        assert self._next_id is not None
        streams = self._association.streams
        for _ in range(streams // 2 + 1):
            id = self._next_id if self._next_id < streams else self._next_id & 1
            self._next_id = id + 2
            if id not in self._channels:
                return id
        raise StateError("every channel id is in use")

    def _add(self, channel: Channel) -> None:
        self._channels[channel._stream.id] = channel
        self._receiving.add(channel._stream.id)
        if not channel.negotiated:
            self._held.drop_ended(channel._stream.id)
        if self._established:
            self._announce(channel)

    def _take_over(self, stand_in: Channel, channel: Channel) -> None:
        """The peer has just closed the channel that we open: it gets what was held, and closes."""
        id = stand_in._stream.id
        self._refused.remove(stand_in)
        self._channels[id], channel._stream, channel.state = channel, stand_in._stream, "closing"
        if self._held.resets(id):
            self._receiving.add(id)
        self._announce(channel)

    def _announce(self, channel: Channel) -> None:
        if channel._stream.id >= self._association.streams:
            self._forget(channel, _NO_STREAM)
            return
        if channel.state == "connecting":
            channel.state = "open"
        self._events.append(ChannelOpened(channel))
        self._release(channel._stream.id)

    def _on_message(self, message: Message) -> None:
        channel, protocol = self._channels.get(message.stream), message.protocol
        if channel is None and protocol == dcep.DCEP:
            self._on_open(message)
        elif channel is None and (message.stream, protocol) == _FILLER:
            return
        elif channel is None or message.stream not in self._receiving:
            # After a reset it is for the next channel with this id.
            self._hold(message.stream, message)
        elif channel not in self._refused:
            channel._opening = None
            if protocol == dcep.BINARY:
                self._events.append(MessageReceived(channel, message.data))
            elif protocol == dcep.STRING:
                self._events.append(MessageReceived(channel, message.data.decode(errors="replace")))
            elif protocol in (dcep.EMPTY_STRING, dcep.EMPTY_BINARY):
                empty = "" if protocol == dcep.EMPTY_STRING else b""
                self._events.append(MessageReceived(channel, empty))
            elif protocol != dcep.DCEP:
                # RFC 8831 §6.6 closes a channel that carries an unknown protocol.
                self._begin_closing(channel)

    def _on_open(self, message: Message) -> None:
        """Any free id will do, odd or even: a peer with the wrong one harms nobody."""
        id, association = message.stream, self._association
        if message.data.startswith(dcep.ACK) or id >= association.streams:
            return
        try:
            options = dcep.Open.decode(message.data)
        except DecodeError:
            self._refuse(id)
            return
        names = self._names + len(options.label) + len(options.protocol)
        if len(self._channels) >= association.config.max_channels or names > MAX_NAMES:
            self._refuse(id)
            return
        self._names = names
        channel = Channel(id, options, negotiated=False, local=False)
        association.send(Outgoing(channel._stream, dcep.DCEP, dcep.ACK, counted=False))
        self._add(channel)

    def _refuse(self, id: int) -> None:
        """Reset the stream, which closes the peer's channel (RFC 8832 §6)."""
        self._take_held(id)
        self._begin_closing(self._reserve(id))

    def _reserve(self, id: int) -> Channel:
        channel = self._channels[id] = Channel(id, dcep.Open(), negotiated=False, local=False)
        self._receiving.add(id)
        self._refused.add(channel)
        if len(self._refused) > self._association.config.max_channels:
            self._association.abort(Reason("too-many-channels", "the peer opens too many channels"))
        return channel

    def _hold(self, id: int, item: Item) -> None:
        """What is held may take half the receive window. Then its channel is refused."""
        held = self._held
        held.add(id, item)
        resets = 0 if isinstance(item, Message) else held.resets(id)
        if held.size > self._association.config.window // 2 or resets > MAX_HELD_RESETS:
            held.take(id)
            if id not in self._channels:
                if id < self._association.streams and item is not Reset.ANSWERED:
                    self._refuse(id)
            elif item is not Reset.ANSWERED:
                self._association.abort(Reason("sctp-violation", f"data on closed channel {id}"))
        self.set_backlog(self._backlog)

    def _take_held(self, id: int) -> list[Item]:
        items = self._held.take(id)
        self.set_backlog(self._backlog)
        return items

    def _release(self, id: int) -> None:
        for item in self._take_held(id):
            if isinstance(item, Message):
                self._on_message(item)
            elif item is Reset.UNANSWERED:
                self._on_incoming_reset(id)
            elif id not in self._receiving:
                self._hold(id, item)
            elif self._channels[id].state == "closing":
                self._receiving.remove(id)
            else:
                self._forget(self._channels[id])

    def _begin_closing(self, channel: Channel) -> None:
        if channel.state in ("connecting", "open"):
            channel.state = "closing"
            self._association.reset(channel._stream)

    def _on_incoming_reset(self, id: int) -> None:
        if id in self._receiving:
            self._receiving.remove(id)
            channel = self._channels[id]
            if channel._opening and channel.state == "open":
                channel.reason = _REFUSED
            self._begin_closing(channel)
            if channel._reset_out:
                self._finish(channel)
        elif id in self._channels:
            self._hold(id, Reset.UNANSWERED)
        elif id < self._association.streams:
            # The peer's close waits for our reset, although we never opened it (RFC 8831 §6.7).
            self._begin_closing(self._reserve(id))
            self._receiving.remove(id)
            if id in self._held:
                self._hold(id, Reset.ANSWERED)

    def _on_outgoing_reset(self, id: int, performed: bool) -> None:
        channel = self._channels.get(id)
        if channel and not performed:
            # Its sequence numbers did not start again, so the id cannot be used any more.
            self._forget(channel)
            self._reserve(id).state = "closing"
        elif channel:
            channel._reset_out = True
            if id not in self._receiving:
                self._finish(channel)

    def _finish(self, channel: Channel) -> None:
        self._forget(channel)
        self._release(channel._stream.id)

    def _forget(self, channel: Channel, reason: Reason | None = None) -> None:
        self._channels.pop(channel._stream.id, None)
        self._receiving.discard(channel._stream.id)
        if not channel.local:
            self._names -= len(channel.label) + len(channel.protocol)
        channel.state, channel.reason = "closed", reason or channel.reason
        if channel in self._refused:
            self._refused.remove(channel)
        else:
            self._events.append(ChannelClosed(channel))


def check_options(options: dcep.Open, id: int | None) -> None:
    """Raises `ValueError` if no channel can be opened with these."""
    if not 0 <= (id or 0) <= MAX_ID:
        raise ValueError(f"a channel's id must be from 0 to {MAX_ID}")
    retransmits, lifetime = options.max_retransmits, options.max_lifetime
    if retransmits is not None and lifetime is not None:
        raise ValueError("give max_retransmits or max_lifetime, not both")
    if not (0 <= (retransmits or 0) < 1 << 32 and 0 <= (lifetime or 0) * 1000 <= 0xFFFFFFFF):
        raise ValueError("max_retransmits or max_lifetime is negative or too large")
    if max(len(options.label.encode()), len(options.protocol.encode())) > 0xFFFF:
        raise ValueError("a label or protocol may have at most 65,535 bytes")
