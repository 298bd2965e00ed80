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
from warp.parameters import Codec, Description, Direction, TransportParameters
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
        self._unagreed: tuple[Track, ...] = ()
        """Tracks that were added here, and have yet to be negotiated."""
        self._channels: dict[ChannelInfo, Channel] = {}
        self._first_channel: Channel | None = None
        self._unaccepted: Inbox[Channel] = Inbox()
        self._remote: TransportParameters | None = None
        self._backlog = 0
        self._changed = Signal()
        self._ended = False
        self._connected_callbacks: list[Callable[[Any], object]] = []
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
        """Which optimisations the call really uses."""
        return self.session.features

    @property
    def channel(self) -> Channel:
        """The first data channel. One that the peer opens by DCEP comes from `channels()`."""
        if self._first_channel is None:
            raise LookupError("the call has no data channel yet: open one, or wait on channels()")
        return self._first_channel

    @property
    def tracks(self) -> list[Track]:
        """One for each media section that is agreed, or added and not yet negotiated."""
        return [*self._tracks.values(), *self._unagreed]

    @property
    def audio(self) -> Track | None:
        """The first audio track."""
        return next((track for track in self.tracks if track.kind == "audio"), None)

    def open_channel(
        self,
        label: str = "",
        *,
        id: int | None = None,
        ordered: bool = True,
        max_retransmits: int | None = None,
        max_lifetime: float | None = None,
        protocol: str = "",
    ) -> Channel:
        """With an `id` the channel is pre-negotiated, and the peer opens the same; else by DCEP."""
        info = self.session.open_channel(
            label,
            id=id,
            ordered=ordered,
            max_retransmits=max_retransmits,
            max_lifetime=max_lifetime,
            protocol=protocol,
        )
        self.port.wake(self.session)
        return self._wrap(info)

    def channels(self) -> AsyncIterator[Channel]:
        """Each data channel of the call, ours and the peer's, once."""
        return self._unaccepted

    def add_track(
        self, kind: str, direction: Direction = "sendrecv", codecs: Sequence[Codec] | None = None
    ) -> Track:
        """Put an `audio` or `video` section in the next offer.

        If the peer offers first, the track takes the peer's first new section of that kind.
        """
        track = Track(self, self.session.add_media(kind, direction, codecs), kind)
        self._unagreed += (track,)
        return track

    def create_offer(self, *, ice_restart: bool = False) -> str:
        """The first offer, or a later one for what has changed."""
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
        rejected = {(section.mid, section.kind) for section in answer.sections if section.rejected}
        for track in self._unagreed:
            if (track.mid, track.kind) in rejected:
                track._inbox.end()
        self._unagreed = tuple(track for track in self._unagreed if not track._inbox.ended)
        self._negotiated(answer)

    def add_remote_candidate(self, line: str) -> None:
        """Take a trickled `candidate:…` line, or the end of candidates, which changes nothing."""
        if line.strip().lower().removeprefix("a=") in ("", "end-of-candidates"):
            return
        candidate = sdp.parse_candidate(line)
        self.session.add_remote_candidate(candidate, self.port.now())
        reach(self.port, self.session, [candidate])
        self.port.wake(self.session)

    async def connected(self) -> None:
        """Wait until the peer is verified. Raises `CallEnded` if it never will be."""
        await self._reach("connected")

    async def writable(self) -> None:
        """Wait until media sent with `early=True` can leave. Raises `CallEnded` if it never can."""
        await self._reach("early", "connected")

    async def wait_closed(self) -> Reason:
        """Wait until the call has ended, for whatever reason."""
        while not (self._ended and self.reason):
            await self._changed.wait()
        return self.reason

    def add_connected_callback(self, callback: Callable[[Self], object]) -> None:
        """Internal: `callback(call)` runs once, when the peer is verified."""
        if self.session.transport.connected:
            callback(self)
        else:
            self._connected_callbacks.append(callback)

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

    async def _reach(self, *milestones: str) -> None:
        while self.session.milestones.keys().isdisjoint(milestones):
            if self.reason:
                raise CallEnded(self.reason)
            await self._changed.wait()

    def _attach(self) -> None:
        """The tracks follow the agreement: a section that is declined may still look live."""
        self.port.attach(self.session, self._handle)
        old, self._tracks = self._tracks, {}
        for media in self.session.agreement.media if self.session.agreement else ():
            mid = media.mid
            self._tracks[mid] = old.pop(mid) if mid in old else self._place(mid, media.kind)
        for track in old.values():
            track._inbox.end()

    def _place(self, mid: str, kind: str) -> Track:
        """Sections go to the added tracks of their kind in order, as in `Negotiator`."""
        fitting = (track for track in self._unagreed if track.kind == kind)
        track = next(fitting, None) or Track(self, mid, kind)
        track.mid = mid
        self._unagreed = tuple(other for other in self._unagreed if other is not track)
        return track

    def _negotiated(self, remote: Description) -> None:
        self._attach()
        known, self._remote = self._remote, remote.transport
        old = known.candidates if known and known.ice == self._remote.ice else ()
        reach(self.port, self.session, [c for c in self._remote.candidates if c not in old])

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
            case events.EarlyWritable():
                self._changed.notify()
            case events.Connected():
                remember_rtt(self.session.transport)
                while self._connected_callbacks:
                    self._connected_callbacks.pop(0)(self)
                self._changed.notify()
            case events.Closed():
                self._on_closed()
        if self.on_event:
            self.on_event(event)

    def _on_channel_closed(self, channel: Channel) -> None:
        del self._channels[channel.info]
        channel._end()
        crowded = len(self._unaccepted.items) * (1 + channel._names // 1024) > _MAX_UNACCEPTED
        if crowded and not channel._inbox.items:
            self._unaccepted.discard(channel)

    def _on_closed(self) -> None:
        self._ended = True
        self._changed.notify()
        self._unaccepted.end()
        for channel in self._channels.values():
            channel._end()
        for track in self.tracks:
            track._inbox.end()
        while self._close_callbacks:
            self._close_callbacks.pop(0)(self)
