"""What an application reads and writes: data channels and media tracks."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Self

from warp import channels
from warp.aio.inbox import Inbox, Signal
from warp.parameters import Codec
from warp.reason import Reason
from warp.rtp import RtpPacket

if TYPE_CHECKING:
    from warp.aio.call import Call

_HIGH_WATER = 256 * 1024
"""`send` waits while more than this is queued on its channel."""
_LOW_WATER = 128 * 1024
_MESSAGE_OVERHEAD = 64
"""Counted for each unread message, so that empty ones fill the window too."""
_MAX_UNREAD_PACKETS = 512
_CHANNEL_CLOSED = Reason("channel-closed", "the data channel is closed", error=False)
_TRACK_ENDED = Reason("track-ended", "the media section was stopped or declined", error=False)


class CallEnded(ConnectionError):
    """The call, or the channel, ended before the operation could finish."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


class Channel:
    """A data channel. `async for` gives its messages, and stops when it or the call ends.

    Unread messages close the call's receive window, which slows the peer on every channel.
    """

    __slots__ = ("_call", "_drained", "_inbox", "_names", "info")

    def __init__(self, call: "Call", info: channels.Channel) -> None:
        self.info = info
        """The channel's options and state."""
        self._call = call
        self._inbox: Inbox[str | bytes] = Inbox()
        self._drained = Signal()
        self._names = len(info.label) + len(info.protocol)
        """Each unread message pays for these too, since it keeps a closed channel alive."""
        info.buffered_low = _LOW_WATER

    @property
    def id(self) -> int | None:
        return self.info.id

    @property
    def label(self) -> str:
        return self.info.label

    @property
    def buffered_amount(self) -> int:
        return self.info.buffered_amount

    @property
    def closed(self) -> bool:
        return self._inbox.ended or self._call.reason is not None

    async def send(self, message: str | bytes, *, early: bool = False) -> None:
        """Queue a message, once there is room. It may be called before the call is connected.

        With `early=True` a server sends it a round trip sooner, to a peer that could be anyone.
        """
        while self.info.buffered_amount > _HIGH_WATER and not self.closed:
            await self._drained.wait()
        self.send_nowait(message, early=early)

    def send_nowait(self, message: str | bytes, *, early: bool = False) -> None:
        """Like `send`, whatever is queued already."""
        call = self._call
        if self.closed or self.info.state == "closing":
            raise CallEnded(call.reason or _CHANNEL_CLOSED)
        call.session.send(self.info, message, call.port.now(), early=early)
        call.port.wake(call.session)

    async def receive(self) -> str | bytes:
        """The next message. Raises `CallEnded` if there will be none."""
        async for message in self:
            return message
        raise CallEnded(self._call.reason or _CHANNEL_CLOSED)

    def close(self) -> None:
        """Close the channel once what is queued on it has been delivered."""
        if not self.closed:
            self._call.session.close_channel(self.info)
            self._call.port.wake(self._call.session)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str | bytes:
        message = await anext(self._inbox)
        self._call._add_backlog(-len(message) - _MESSAGE_OVERHEAD - self._names)
        return message

    def _deliver(self, message: str | bytes) -> None:
        self._inbox.put(message)
        self._call._add_backlog(len(message) + _MESSAGE_OVERHEAD + self._names)

    def _end(self) -> None:
        self._inbox.end()
        self._drained.notify()


class Track:
    """One media section, both ways. `async for` gives its RTP packets as they arrive.

    Media is not worth waiting for: if the application falls behind, the oldest packets go.
    """

    __slots__ = ("_call", "_inbox", "kind", "mid")

    def __init__(self, call: "Call", mid: str, kind: str) -> None:
        self.mid = mid
        self.kind = kind
        self._call = call
        self._inbox: Inbox[RtpPacket] = Inbox(_MAX_UNREAD_PACKETS)

    @property
    def codecs(self) -> tuple[Codec, ...]:
        """The agreed codecs, or none if the section is not agreed. `send` uses the first."""
        agreement = self._call.session.agreement
        sections = agreement.media if agreement and self._agreed else ()
        return next((media.codecs for media in sections if media.mid == self.mid), ())

    def send(
        self,
        payload: bytes,
        *,
        samples: int | None = None,
        marker: bool = False,
        early: bool = False,
    ) -> bool:
        """Send one encoded frame now. Returns False if the call cannot carry it, yet or any more.

        `samples` is its duration in clock ticks, which an Opus packet itself tells.
        """
        if not self._agreed:
            return False
        port, session = self._call.port, self._call.session
        now = port.now()
        if datagram := session.seal_frame(self.mid, payload, now, samples, marker):
            port.send(datagram)
            return True
        port.wake(session)
        return session.send_frame(
            self.mid, payload, now, samples=samples, marker=marker, early=early
        )

    def send_packet(self, packet: RtpPacket, *, early: bool = False) -> bool:
        """Like `send`, for a packet that the caller has made or is forwarding."""
        port, session = self._call.port, self._call.session
        port.wake(session)
        return self._agreed and session.send_packet(self.mid, packet, port.now(), early=early)

    async def receive(self) -> RtpPacket:
        """The next packet. Raises `CallEnded` if there will be none."""
        async for packet in self:
            return packet
        raise CallEnded(self._call.reason or _TRACK_ENDED)

    def request_key_frame(self) -> None:
        """Ask the peer for a key frame of the video that it has been sending."""
        port, session = self._call.port, self._call.session
        if self._agreed:
            session.request_key_frame(self.mid, port.now())
            port.wake(session)

    def __aiter__(self) -> AsyncIterator[RtpPacket]:
        return self._inbox

    @property
    def _agreed(self) -> bool:
        """Until then the peer's offer may give our mid to another section."""
        return self._call._tracks.get(self.mid) is self
