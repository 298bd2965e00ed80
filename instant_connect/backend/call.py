"""A call as a backend's application gets it. It lives as long as one link to a transceiver."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace

from instant_connect.backend.channels import BackendChannels
from instant_connect.backend.feed import PacketFeed, Readers
from instant_connect.backend.handover import Handover, Stage
from instant_connect.backend.link import TransceiverLink
from instant_connect.backend.track import OPUS, BackendTrack
from instant_connect.fleet import protocol, websocket
from instant_connect.fleet.link_socket import FAILURE, NORMAL, LinkSocket
from instant_connect.fleet.protocol import Event, Input, OpenChannel, Role
from warp.aio import AnyCall, AnyChannel, CallEnded
from warp.aio.lifetime import APPLICATION_ERROR, BaseCall, undelivered_reason
from warp.aio.streams import MAX_UNREAD_PACKETS
from warp.reason import Reason, StateError
from warp.rtp import RtpPacket
from warp.session import Features
from warp.session.early import mark_early
from warp.text import printable
from warp.transport import HANG_UP
from warp.wire import DecodeError

MAX_UNREAD = 1 << 20
"""With more bytes of messages unread, the event socket is not read, which slows the client."""
MAX_MESSAGE = protocol.MAX_EVENT // 6 - 100
"""What fits in an event even if JSON escapes every character."""
CHANNEL_GRACE = 5.0
"""How long `close` waits for a channel that has messages to send and is not open yet."""

_LOST = Reason("transceiver-lost", "the link to the transceiver broke")
_ROLES: dict[str, Role] = {"primary": "primary", "standby": "standby"}

log = logging.getLogger(__name__)


class BackendCall(BaseCall, AnyCall):
    """A call behind a transceiver. A `Backend` makes it, and `warp.AnyCall` describes it."""

    def __init__(self, link: str, accept: protocol.Accept, on_start: Callable[[], None]) -> None:
        super().__init__("")
        self.link = link
        """Names this backend's part in the call."""
        self.client: str | None = None
        """The client's `IP:PORT`, once it is known."""
        self._link = TransceiverLink(
            LinkSocket(protocol.EVENTS, self._take_event, self._has_room, self._on_socket_change),
            LinkSocket(protocol.AUDIO, self._take_audio, lambda: True, self._on_socket_change),
        )
        self._started = False
        self._accept = accept
        self._on_start = on_start
        self._features = Features(False, False, None, None, False)
        self._reason: Reason | None = None
        self._confirmed = 0
        """How many of our messages are known to have reached the client."""
        self._readers = Readers(lambda: self._handover.on_wait())
        self._channels = BackendChannels(self, self._link, self._readers)
        self._track: BackendTrack | None = None
        self._packets = PacketFeed(self._readers, MAX_UNREAD_PACKETS)
        self._held_packets: deque[RtpPacket] = deque(maxlen=MAX_UNREAD_PACKETS)
        self._handover: Handover = Handover(
            self, self._link, self._readers, self._channels, self._packets, self._hear_held
        )
        self._refusal: str | None = None
        """Why the last handover failed."""

    @property
    def reason(self) -> Reason | None:
        return self._reason

    @property
    def undelivered(self) -> int:
        """How many messages may be lost. The transceiver confirms them only when the call ends."""
        return max(0, self._channels.sent + self._channels.held - self._confirmed)

    @property
    def features(self) -> Features:
        return self._features

    @property
    def channel(self) -> AnyChannel:
        if not self._link.max_message:
            raise LookupError("the call has no data channel, and no data section has been agreed")
        return self._channels.first or self._channels.new()

    @property
    def tracks(self) -> list[BackendTrack]:
        return [self._track] if self._track else []

    @property
    def audio(self) -> BackendTrack | None:
        return self._track

    def channels(self) -> AsyncIterator[AnyChannel]:
        return self._channels.unaccepted

    def open_channel(
        self,
        label: str = "",
        *,
        id: int | None = None,
        ordered: bool = True,
        max_retransmits: int | None = None,
        max_lifetime: float | None = None,
        protocol: str = "",
    ) -> AnyChannel:
        """A standby or a shadow gets the channel that the primary opened with that id or label."""
        if self.reason or self._channels.closing:
            raise CallEnded(self.reason or HANG_UP)
        if not self._link.max_message:
            raise StateError("this call has no data section")
        lifetime = None if max_lifetime is None else round(max_lifetime * 1000)
        request = next(self._channels.requests)
        return self._channels.request(
            OpenChannel(request, label, protocol, id, ordered, max_retransmits, lifetime)
        )

    async def writable(self) -> None:
        """It does not wait, since the transceiver keeps early frames until they can leave."""
        if self.reason:
            raise CallEnded(self._tell())

    async def hand_over(self, backend: str) -> None:
        """Move the call to the backend with that name in the fleet file.

        It returns once the call has left this backend, and raises `RuntimeError` if it stays.
        """
        if self._handover.stage is not Stage.ACTIVE or not self._link.live or self.reason:
            raise StateError("only the backend that has the call can hand it over")
        self._refusal = None
        self._link.send(protocol.HandOver(backend))
        await self._until(lambda: self._refusal)
        if self._refusal:
            raise RuntimeError(self._refusal)

    def abort(self, reason: Reason = HANG_UP) -> None:
        """Hang up without waiting for queued audio. With an error, the client sees one too."""
        if self._track:
            self._track.clear()
        if not (self.reason or reason.error or self._link.events.unsent):
            self._confirmed = self._channels.sent  # The transceiver delivers what it has.
        super().abort(reason)

    @property
    def _unread(self) -> int:
        return self._channels.backlog

    def _stop_sending(self) -> Callable[[], object]:
        """A call that is hanging up waits for the transceiver to say how that went."""
        hanging_up = self._channels.closing
        self._channels.stop_sending()
        return lambda: hanging_up or self._link.events.unsent

    async def _until(self, condition: Callable[[], object]) -> None:
        task = self._readers.enter()
        try:
            await super()._until(condition)
        finally:
            self._readers.waiting.discard(task)

    async def _deliver(self, patient: bool) -> None:
        """The transceiver has the timeouts for a client that has stalled."""
        if not self._link.live:
            return
        self._channels.stop_sending()
        self._link.events.resume()
        with suppress(TimeoutError):
            async with asyncio.timeout(CHANNEL_GRACE):
                await self._until(lambda: not self._channels.held)
        if not self._channels.held:
            await self._until(lambda: self._handover.stage is not Stage.ACTIVATING)
            self._link.end_audio()
            self._link.send(protocol.HangUp())
            await self._until(lambda: False)

    def _end(self, reason: Reason, *, acknowledge: bool = False) -> None:
        """With `acknowledge`, the reason is the transceiver's, so it is sent no failure back."""
        if self.reason:
            return
        cut = reason.error or self._channels.held or self._link.events.unsent
        if self.undelivered and not reason.error:
            reason = undelivered_reason(self.undelivered)
        self._reason = reason
        self._handover.tasks.cancel()
        for socket in self._link.audio, self._link.events:
            socket.abort(FAILURE if cut and not acknowledge else NORMAL, reason.code)
        self._channels.end()
        self._packets.end()
        self._on_ended()

    def _has_room(self) -> bool:
        if self._link.events.disconnected or self._channels.closing:
            return True
        return self._channels.backlog <= MAX_UNREAD and self._handover.stage is not Stage.ACTIVATING

    def _on_socket_change(self) -> None:
        events = self._link.events
        if events.finished:
            self._end(_LOST)
        elif events.disconnected:
            events.resume()
        self._channels.wake_senders()
        self._changed.notify()

    def _take_event(self, data: bytes | None) -> None:
        try:
            event = protocol.decode_event(data or b"")
            if self._started == isinstance(event, protocol.Start):
                raise DecodeError("start must be the first event, and come once")
        except DecodeError as error:
            self._end(Reason("protocol-error", f"the transceiver broke the protocol: {error}"))
        else:
            if event and not self.reason:
                self._on_event(event)
                self._changed.notify()

    def _on_event(self, event: Event) -> None:
        channels, handover = self._channels, self._handover
        match event:
            case protocol.Start():
                self._start(event)
            case protocol.Received() if event.live or self.role == "shadow":
                channel = channels.by_id.get(event.channel)
                # An application that has hung up and stopped reading must not hold up `end`.
                if channel and not (channels.closing and channels.backlog > 2 * MAX_UNREAD):
                    message = mark_early(event.message) if event.early else event.message
                    channels.deliver(channel, message)
                self._link.confidential |= bool(event.early)
            case protocol.ChannelAdded():
                channels.on_added(event)
            case protocol.ChannelRemoved():
                channels.on_removed(event.channel, event.error)
            case protocol.Verified():
                self.client, self._link.confidential = event.client, True
                self._features = Features(
                    *(event.sped, event.snap, event.dtls_version, event.group, event.post_quantum),
                    psk=bool(event.psk),
                    zero_rtt=bool(event.zero_rtt),
                )
                self._on_verified()
            case protocol.Pause():
                handover.pause()
            case protocol.Release():
                handover.release()
            case protocol.Resume():
                handover.resume()
            case protocol.Activate():
                handover.activate(event.state)
            case protocol.NotHandedOver():
                self._refusal = event.message
            case protocol.Error():
                log.warning("call %s: %s", printable(self.id), printable(event.message))
                channels.on_refused(event.request, event.message)
            case protocol.Ended():
                self._confirmed = 0 if event.error else event.messages
                reason = Reason(event.reason, event.message, event.error, event.remote)
                if event.reason == "handed-over":
                    handover.finish()
                self._end(reason, acknowledge=True)

    def _start(self, start: protocol.Start) -> None:
        self.id, self.instant, self.context = start.call, start.instant, start.context
        self.client, self.role = start.client, _ROLES.get(start.role, "shadow")
        self.api, self.session_config = start.api, start.session or {}
        self._link.max_message = min(start.max_message, MAX_MESSAGE)
        self._link.live = self.role == "primary"
        if start.audio:
            self._track = BackendTrack(self, self._link, self._packets, start.opus)
        self._started = True
        if self.role == "standby":
            self._handover.stage = Stage.WARMING
        peer = websocket.address_of(self._link.events, peer=True)
        self._link.send(replace(self._accept, peer=peer))
        self._on_start()

    def _take_audio(self, data: bytes | None) -> None:
        if not data:
            return
        if data[0] == Input.END:
            self._handover.on_audio_end()
        elif len(data) > protocol.INPUT.size and (data[0] == Input.LIVE or self.role == "shadow"):
            _, sequence, timestamp = protocol.INPUT.unpack_from(data)
            payload = data[protocol.INPUT.size :]
            packet = RtpPacket(OPUS.payload_type, sequence, timestamp, 0, payload)
            if self._handover.stage in (Stage.READY, Stage.ACTIVATING):
                self._held_packets.append(packet)
            else:
                self._hear(packet)

    def _hear(self, packet: RtpPacket) -> None:
        if not (self.on_media and self._track):
            self._packets.put(packet)
            return
        try:
            self.on_media(self._track.mid, packet)
        except Exception:
            log.exception("call %s: on_media failed", printable(self.id))
            self.abort(APPLICATION_ERROR)

    def _hear_held(self) -> None:
        while self._held_packets:
            self._hear(self._held_packets.popleft())
        self._changed.notify()
