"""A session on a port, as an asyncio application sees it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self

from warp import events, sdp
from warp.aio.inbox import Inbox, Signal
from warp.aio.port import Port
from warp.aio.remote import reach, remember_rtt
from warp.aio.streams import CallEnded, Channel, Track
from warp.channels import Channel as ChannelInfo
from warp.parameters import Codec, Description, Direction
from warp.reason import Reason
from warp.rtp import RtpPacket
from warp.session import Features, Session
from warp.transport import HANG_UP

_MAX_UNACCEPTED = 1024
"""Past this many channels that `channels()` has yet to give, closed and empty ones are left out."""


class Call:
    """One call. As an async context manager it closes on exit.

    `on_media` gets each RTP packet with its mid, in place of the tracks' queues. `on_event` gets
    every event of the session, after the call has handled it.
    """

    def __init__(
        self,
        port: Port,
        session: Session,
        *,
        on_media: Callable[[str, RtpPacket], object] | None = None,
        on_event: Callable[[events.SessionEvent], object] | None = None,
    ) -> None:
        self.id = secrets.token_urlsafe(16)
        """Unguessable, so it can name the call in a URL."""
        self.port = port
        self.session = session
        self.on_media = on_media
        self.on_event = on_event
        self._tracks: dict[str, Track] = {}
        self._channels: dict[ChannelInfo, Channel] = {}
        self._first_channel: Channel | None = None
        self._unaccepted: Inbox[Channel] = Inbox()
        self._backlog = 0
        self._changed = Signal()
        self._ended = False
        self._close_callbacks: list[Callable[[Any], object]] = []
        for candidate in port.candidates:
            session.add_local_candidate(candidate, port.now())
        self._attach()

    @property
    def reason(self) -> Reason | None:
        """Why the call ended, once it has."""
        return self.session.reason

    @property
    def features(self) -> Features:
        return self.session.features

    @property
    def channel(self) -> Channel:
        """The first data channel."""
        if self._first_channel is None:
            raise LookupError("the call has no data channel yet")
        return self._first_channel

    @property
    def tracks(self) -> list[Track]:
        return list(self._tracks.values())

    @property
    def audio(self) -> Track | None:
        """The first audio track."""
        return next((track for track in self._tracks.values() if track.kind == "audio"), None)

    def open_channel(self, label: str = "", **options: Any) -> Channel:
        """The options are those of `Session.open_channel`; `id` makes it pre-negotiated."""
        channel = self._wrap(self.session.open_channel(label, **options))
        self.port.wake(self.session)
        return channel

    def channels(self) -> AsyncIterator[Channel]:
        """Each data channel of the call, ours and the peer's, once."""
        return self._unaccepted

    def add_track(
        self, kind: str, direction: Direction = "sendrecv", codecs: Sequence[Codec] | None = None
    ) -> Track:
        """Put an `audio` or `video` section in the next offer."""
        mid = self.session.add_media(kind, direction, codecs)
        self._tracks[mid] = Track(self, mid, kind)
        return self._tracks[mid]

    def create_offer(self, *, ice_restart: bool = False) -> str:
        offer = self.session.create_offer(ice_restart=ice_restart)
        self._attach()
        return sdp.write(offer)

    def accept_offer(self, offer: str | Description) -> str:
        """Returns the answer. Raises `SdpError` or `NegotiationError`, both `ValueError`s."""
        offer = sdp.parse(offer) if isinstance(offer, str) else offer
        answer = self.session.accept_offer(offer, self.port.now())
        self._negotiated(offer)
        return sdp.write(answer)

    def accept_answer(self, answer: str | Description) -> None:
        """The first packet leaves in this turn of the loop. Raises like `accept_offer`."""
        answer = sdp.parse(answer) if isinstance(answer, str) else answer
        self.session.accept_answer(answer, self.port.now())
        self._negotiated(answer)

    def add_remote_candidate(self, line: str) -> None:
        """Take a trickled `candidate:…` line."""
        candidate = sdp.parse_candidate(line)
        self.session.add_remote_candidate(candidate, self.port.now())
        reach(self.port, self.session, [candidate])
        self.port.wake(self.session)

    async def connected(self) -> None:
        """Wait until the peer is verified. Raises `CallEnded` if it never will be."""
        while "connected" not in self.session.milestones:
            if self.reason:
                raise CallEnded(self.reason)
            await self._changed.wait()

    async def wait_closed(self) -> Reason:
        while not (self._ended and self.reason):
            await self._changed.wait()
        return self.reason

    def add_close_callback(self, callback: Callable[[Self], object]) -> None:
        """`callback(call)` runs once, when the call has ended."""
        if self._ended:
            callback(self)
        else:
            self._close_callbacks.append(callback)

    async def close(self, timeout: float = 5.0) -> None:
        """Hang up once the peer has every message that was sent, or after `timeout` seconds."""
        try:
            if self.reason is None:
                self.session.shutdown(self.port.now())
                self.port.wake(self.session)
            await asyncio.wait_for(self.wait_closed(), timeout)
        except TimeoutError:
            pass
        finally:
            self.abort()

    def abort(self, reason: Reason = HANG_UP) -> None:
        """Hang up at once. The peer is told, but queued messages may be lost."""
        if self.reason is None:
            self.session.close(self.port.now(), reason)
            self.port.wake(self.session)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.abort()
        else:
            await self.close()

    def _attach(self) -> None:
        self.port.attach(self.session, self._handle)
        for media in self.session.agreement.media if self.session.agreement else ():
            if media.mid not in self._tracks:
                self._tracks[media.mid] = Track(self, media.mid, media.kind)

    def _negotiated(self, remote: Description) -> None:
        self._attach()
        reach(self.port, self.session, remote.transport.candidates)
        live = {section.mid for section in remote.sections if not section.rejected}
        known = {section.mid for section in remote.sections}
        for mid in known.intersection(self._tracks) - live:
            self._tracks.pop(mid)._inbox.end()

    def _wrap(self, info: ChannelInfo) -> Channel:
        channel = self._channels.get(info)
        if channel is None:
            channel = self._channels[info] = Channel(self, info)
            self._first_channel = self._first_channel or channel
            self._unaccepted.put(channel)
        return channel

    def _add_backlog(self, change: int) -> None:
        self._backlog += change
        if not self._ended:
            self.session.set_backlog(self._backlog)
            self.port.wake(self.session)

    def _handle(self, event: events.SessionEvent) -> None:
        match event:
            case events.MediaReceived():
                if self.on_media:
                    self.on_media(event.mid, event.packet)
                elif track := self._tracks.get(event.mid):
                    track._inbox.put(event.packet)
            case events.MessageReceived():
                self._wrap(event.channel)._deliver(event.message)
            case events.ChannelDrained():
                self._wrap(event.channel)._drained.notify()
            case events.ChannelOpened():
                self._wrap(event.channel)
            case events.ChannelClosed():
                self._on_channel_closed(self._wrap(event.channel))
            case events.Connected():
                remember_rtt(self.session.transport)
                self._changed.notify()
            case events.Closed():
                self._on_closed()
        if self.on_event:
            self.on_event(event)

    def _on_channel_closed(self, channel: Channel) -> None:
        del self._channels[channel.info]
        channel._end()
        if len(self._unaccepted.items) > _MAX_UNACCEPTED and not channel._inbox.items:
            self._unaccepted.discard(channel)

    def _on_closed(self) -> None:
        self._ended = True
        self._changed.notify()
        self._unaccepted.end()
        for channel in self._channels.values():
            channel._end()
        for track in self._tracks.values():
            track._inbox.end()
        while self._close_callbacks:
            self._close_callbacks.pop(0)(self)
