"""A session on a port, as an asyncio application sees it."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace

from warp import events, sdp
from warp.aio._remote import reach, remember_rtt
from warp.aio.channels import Channel, SessionChannels
from warp.aio.interface import AnyCall
from warp.aio.lifetime import INTERRUPTED, BaseCall, undelivered_reason
from warp.aio.port import Port
from warp.aio.roaming import keep_path
from warp.aio.track import Track
from warp.events import MediaReceived, MessageReceived
from warp.parameters import Codec, Description, Direction, TransportParameters
from warp.reason import Reason
from warp.rtp import CallStats, Feedback, RtcpPacket, RtpPacket
from warp.sctp import State
from warp.session import Features, Session
from warp.transport import HANG_UP

_STALL = 5.0
"""Seconds without progress after which `close` gives up."""

_log = logging.getLogger("warp")


class Call(BaseCall, AnyCall):
    """A call that runs in this process. As an async context manager it closes on exit, or aborts
    on an exception.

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
        super().__init__(secrets.token_urlsafe(16))
        self.port = port
        """The port that carries its packets."""
        self.session = session
        """The sans-IO `Session` that it drives."""
        self.on_media = on_media
        self.on_event = on_event
        """A callback that receives each event of the session after the call has handled it."""
        self._tracks: dict[str, Track] = {}
        self._unagreed: tuple[Track, ...] = ()
        """Tracks that were added here, and have yet to be negotiated."""
        self._channels = SessionChannels(self, port, session)
        self._held = 0
        """The bytes of messages that the port's budget has on record for this call."""
        self._remote: TransportParameters | None = None
        self._roaming: asyncio.Task[None] | None = None
        for candidate in port.candidates:
            session.add_local_candidate(candidate, port.now())
        self._attach()
        port._attached[session].after_serving = self._after_serving

    @property
    def reason(self) -> Reason | None:
        """Why the call ended, once it has."""
        reason = self.session.reason
        if reason and not reason.error and self._unsent:
            # The session has never seen the messages that waited for the first channel.
            return replace(reason, message=f"{reason.message}, with messages unsent", error=True)
        return reason

    @property
    def undelivered(self) -> int:
        """How many messages of reliable channels the peer has not acknowledged. After the end,
        those that may be lost."""
        return self.session.undelivered + self._unsent

    @property
    def features(self) -> Features:
        """Which optimisations the call really uses."""
        return self.session.features

    @property
    def stats(self) -> CallStats:
        """The round trip, loss, jitter and bytes so far. Each track has its own too."""
        return self.session.stats

    @property
    def channel(self) -> Channel:
        """The first data channel, whoever opens it. It can be used before the peer has done so:
        what is sent waits. Raises `LookupError` if the descriptions have no data section."""
        if first := self._channels.first:
            return first
        if not (self.session.agreement and self.session.agreement.data):
            raise LookupError("the call has no data channel, and no data section has been agreed")
        return self._channels.new()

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
        return self._channels.wrap(info)

    def channels(self) -> AsyncIterator[Channel]:
        """Yield each data channel once, whichever side opened it."""
        return self._channels.unaccepted

    def add_track(
        self, kind: str, direction: Direction = "sendrecv", codecs: Sequence[Codec] | None = None
    ) -> Track:
        """Put an `audio` or `video` section in the next offer.

        If the peer offers first, the track takes the peer's first new section of that kind.
        """
        track = Track(
            self, self.port, self.session, self.session.add_media(kind, direction, codecs), kind
        )
        self._unagreed += (track,)
        return track

    def create_offer(self, *, ice_restart: bool = False) -> str:
        """Create the first offer, or a later one that describes what has changed."""
        offer = self.session.create_offer(ice_restart=ice_restart)
        self._attach()
        return sdp.write(offer)

    def accept_offer(self, offer: str | Description) -> str:
        """Apply an offer and return the answer. Raises `SdpError` or `NegotiationError`, both
        `ValueError`s."""
        offer = sdp.parse(offer) if isinstance(offer, str) else offer
        answer = self.session.accept_offer(offer, self.port.now())
        self._negotiated(offer)
        return sdp.write(answer)

    def accept_answer(self, answer: str | Description) -> None:
        """Apply the answer and start connecting at once. It raises the errors of `accept_offer`."""
        answer = sdp.parse(answer) if isinstance(answer, str) else answer
        self.session.accept_answer(answer, self.port.now())
        rejected = {(section.mid, section.kind) for section in answer.sections if section.rejected}
        for track in self._unagreed:
            if (track.mid, track.kind) in rejected:
                track._inbox.end()
        self._unagreed = tuple(track for track in self._unagreed if not track._inbox.ended)
        self._negotiated(answer)

    def add_remote_candidate(self, line: str) -> None:
        """Add a trickled `candidate:…` line. An end-of-candidates marker is ignored."""
        if line.strip().lower().removeprefix("a=") in ("", "end-of-candidates"):
            return
        candidate = sdp.parse_candidate(line)
        self.session.add_remote_candidate(candidate, self.port.now())
        reach(self.port, self.session, [candidate])
        self.port.wake(self.session)

    async def writable(self) -> None:
        """Wait until media sent with `early=True` can leave. Raises `CallEnded` if it never can."""
        await self._require(lambda: self._verified or "early" in self.session.milestones)

    def keep_path(self, exchange: Callable[[str], Awaitable[str]] | None = None) -> None:
        """Follow this machine from one network to another. If that takes an ICE restart,
        `exchange` gets the offer and returns the peer's answer; if it fails, it is tried again."""

        async def restart() -> None:
            assert exchange
            self.accept_answer(await exchange(self.create_offer(ice_restart=True)))

        if self._roaming:
            self._roaming.cancel()
        if self.reason is None:
            self.port._follow_addresses()
            self._roaming = self.port.spawn(
                keep_path(self.port, self.session, restart if exchange else None)
            )

    @property
    def _unsent(self) -> int:
        """Messages that the session never took, because they waited for the first channel."""
        return self._channels.held + self._channels.refused

    @property
    def _unread(self) -> int:
        return self._channels.backlog

    def _stop_sending(self) -> Callable[[], object]:
        self._channels.stop_sending()
        return lambda: self.undelivered and self.session.transport.path

    def _end(self, reason: Reason) -> None:
        if self.reason is None:
            association = self.session._data.used
            if reason is INTERRUPTED and association and association.state >= State.SHUTDOWN_SENT:
                reason = HANG_UP  # Each side has finished, and only a last packet is missing.
            if not reason.error and self._unsent:
                reason = undelivered_reason(self.undelivered)
            self.session.close(self.port.now(), reason)
            self.port.wake(self.session)

    async def _deliver(self, patient: bool) -> None:
        """Until the peer is verified, the handshake's own timeouts are the bound."""
        session, channels = self.session, self._channels
        channels.stop_sending()
        shutting_down, left, give_up = False, math.inf, None
        while not self._ended:
            if not (shutting_down or channels.held or self.reason):
                shutting_down = True
                session.shutdown(self.port.now())
                self.port.wake(session)
            if session.transport.connected and not patient and give_up is None:
                left, give_up = session._data.unacknowledged, self.port.now() + _STALL
            try:
                async with asyncio.timeout_at(give_up):
                    await self._changed.wait()
            except TimeoutError:
                if session._data.unacknowledged >= left:
                    return
            give_up = None

    def _attach(self) -> None:
        """The tracks follow the agreement: a section that is declined may still look live."""
        self.port.attach(self.session, self._handle)
        old, self._tracks = self._tracks, {}
        for media in self.session.agreement.media if self.session.agreement else ():
            mid = media.mid
            self._tracks[mid] = old.pop(mid) if mid in old else self._place(mid, media.kind)
        for track in old.values():
            track._agreed = False
            track._inbox.end()

    def _place(self, mid: str, kind: str) -> Track:
        """Sections go to the added tracks of their kind in order, as in `Negotiator`."""
        fitting = (track for track in self._unagreed if track.kind == kind)
        track = next(fitting, None) or Track(self, self.port, self.session, mid, kind)
        track.mid, track._agreed = mid, True
        self._unagreed = tuple(other for other in self._unagreed if other is not track)
        return track

    def _negotiated(self, remote: Description) -> None:
        self._attach()
        known, self._remote = self._remote, remote.transport
        old = known.candidates if known and known.ice == self._remote.ice else ()
        reach(self.port, self.session, [c for c in self._remote.candidates if c not in old])

    def _after_serving(self) -> None:
        session, channels = self.session, self._channels
        if session.reason:
            return
        held = session._data.count_held() + channels.backlog
        if channels.unopened:
            held += channels.held_size
            for id in session._data.unopened:  # The peer pre-negotiated it without telling us.
                self.open_channel(id=id)
                break
        if held != self._held:
            self._held = held
            self.port._budget.note(self._end, held)
        if channels.line:
            channels.offer_room()

    def _handle(self, event: events.SessionEvent) -> None:
        """Media and messages are kept out of the `match`, whose patterns are slow."""
        if type(event) is MediaReceived:
            mid, packet = event
            if self.on_media:
                self.on_media(mid, packet)
            elif track := self._tracks.get(mid):
                track._inbox.put(packet)
        elif type(event) is MessageReceived:
            self._channels.deliver(self._channels.wrap(event.channel), event.message)
        else:
            self._handle_change(event)
        if self.on_event:
            self.on_event(event)

    def _handle_change(self, event: events.SessionEvent) -> None:
        match event:
            case events.ReportsReceived():
                self._on_reports(event.packets)
            case events.ChannelDrained():
                self._channels.wrap(event.channel)._changed.notify()
            case events.ChannelOpened():
                self._channels.wrap(event.channel)
            case events.ChannelClosed():
                self._channels.remove(self._channels.wrap(event.channel))
            case events.EarlyWritable():
                self._changed.notify()
            case events.Connected():
                remember_rtt(self.session.transport)
                self._on_verified()
            case events.Closed():
                self._on_closed()

    def _on_reports(self, packets: list[RtcpPacket]) -> None:
        wanted = {s for p in packets if isinstance(p, Feedback) for s in p.key_frame_ssrcs}
        for mid, sender in self.session.streams.outbound.items() if wanted else ():
            track = self._tracks.get(mid)
            if sender.ssrc in wanted and track and track.on_key_frame_request:
                track.on_key_frame_request()

    def _on_closed(self) -> None:
        self._channels.end()
        self.port._budget.note(self._end, 0)
        if self._roaming:
            self._roaming.cancel()
        if self.port.closed and self.session.transport.path and self.undelivered and not self._told:
            _log.warning("the port was closed during a call: %s", self.reason)
        for track in self.tracks:
            track._inbox.end()
        self._on_ended()
