"""One call and its backends: the one that speaks, a standby during a handover, and a shadow.

The client's messages are not acknowledged until a backend has accepted the call. From then on the
bridge owes them to a backend, so it outlives the call until they have been passed on.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from instant_connect.fleet import protocol
from instant_connect.fleet.backlog import Allowance
from instant_connect.fleet.protocol import Command, HandOver, HangUp, Input, Role
from instant_connect.server.calls import ServerCall
from instant_connect.transceiver.audio_pool import AudioPool
from instant_connect.transceiver.handover import Handover, HandoverFailed
from instant_connect.transceiver.link import CLOSE_TIMEOUT, LINGER, BackendLink, LinkState
from instant_connect.transceiver.metrics import TransceiverMetrics
from instant_connect.transceiver.outbox import ChannelCommand, ChannelOutbox
from instant_connect.transceiver.playout import Playout, Scheduler
from warp import aio, events
from warp.reason import Reason
from warp.rtp import RtpPacket
from warp.session.early import EarlyMessage
from warp.text import printable
from warp.wire import format_address

SLOW_CLIENT_TIMEOUT = 60.0
"""How long a client may take no message, once its backend has hung up."""

_LIVE, _COPY = int(Input.LIVE), bytes([Input.COPY])
_ANY_SIZE = protocol.MAX_EVENT
_pack_input = protocol.INPUT.pack
HANDED_OVER = Reason("handed-over", "another backend has the call", error=False)
_BACKEND_LOST = Reason("backend-lost", "the backend could not be reached, or broke its link")
_UNDELIVERED = Reason("undelivered", "the call ended before all its messages had passed")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the calls of a transceiver use."""

    scheduler: Scheduler
    metrics: TransceiverMetrics
    allowance: Allowance
    backends: Callable[[], Mapping[str, str]]
    audio_pool: AudioPool = field(default_factory=AudioPool)


class Bridge:
    def __init__(self, call: ServerCall, shared: Shared) -> None:
        self._call = call
        self._shared = shared
        self._track = call.audio
        self._mid = self._track.mid if self._track else None
        self._player = Playout(
            shared.scheduler, self._track, lambda: call.session.transport.connected
        )
        self._tasks = asyncio.TaskGroup()
        self._channels: dict[int, aio.Channel] = {}
        self._outbox = ChannelOutbox(call, self._channels, shared.allowance)
        self._hanging_up: asyncio.Task[None] | None = None
        self._pumps: set[asyncio.Task[None]] = set()
        self._links: list[BackendLink] = []
        """Those that are told what happens in the call."""
        self._running: set[BackendLink] = set()
        self._live: BackendLink | None = None
        """The link that has the call."""
        self._handover: Handover | None = None
        self._settled = asyncio.Event()
        """Set while there is no handover."""
        self._settled.set()
        self._set_acknowledging(False)
        call.on_media, call.on_event = self._on_media, self._on_event

    @property
    def backend(self) -> str | None:
        return self._live.backend if self._live and not self._call.reason else None

    async def run(self, shadow: bool) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self._outbox.run())
                self._live = self._open("primary", "primary")
                self._live.start_output()
                if shadow:
                    self._open("shadow", "shadow")
                async for channel in self._call.channels():
                    self._add_channel(channel)
                await self._finish(await self._call.wait_closed())
        finally:
            self._outbox.backlog.clear()

    def on_accept(self, link: BackendLink) -> None:
        if link is self._live:
            self._set_acknowledging(True)

    def has_room(self, link: BackendLink) -> bool:
        return link.role != "primary" or not self._outbox.backlog.full or bool(self._call.reason)

    def take(self, link: BackendLink, command: Command, size: int) -> None:
        if link.role != "primary" or self._call.reason:
            return  # A shadow can run the same program as the primary, and changes nothing.
        if isinstance(command, ChannelCommand):
            self._outbox.put(link, command, size)
        elif isinstance(command, HangUp):
            self._hang_up(link)
        elif isinstance(command, HandOver):
            try:
                self.hand_over(command.backend)
            except HandoverFailed as error:
                link.send_event(protocol.NotHandedOver(str(error)))
        else:
            link.refuse("the call is already accepted")

    def hand_over(self, backend: str) -> asyncio.Task[str | None]:
        """Begin a handover. The task's result is None, or why it failed later."""
        if backend not in self._shared.backends():
            raise HandoverFailed(f"the fleet file has no backend {backend[:80]!r}")
        if self._handover:
            raise HandoverFailed("a handover is under way")
        if self._ending() or self._live is None or not self._live.working:
            raise HandoverFailed("the call is ending")
        self._handover = Handover(self._live, self._open(backend, "standby"), self._ending)
        self._settled.clear()
        return self._tasks.create_task(self._hand_over(self._handover))

    async def _hand_over(self, handover: Handover) -> str | None:
        old, new, failure = handover.old, handover.new, None
        try:
            await handover.prepare()
        except HandoverFailed as error:
            handover.roll_back(failure := str(error))
            log.warning("call %s stays with %s: %s", self._call.id, old.backend, printable(failure))
        else:
            log.info("call %s has moved from %s to %s", self._call.id, old.backend, new.backend)
            self._live, old.role = new, "standby"
            self._links = [link for link in self._links if link is not old]
            self._tasks.create_task(self._retire(old))
            for unread in old.unread.items:
                await new.until(lambda: not new.congested)
                new.send_event(protocol.Received(unread.channel, True, unread.message))
        old.unread.clear()
        self._shared.metrics.handovers.labels("failed" if failure else "done").inc()
        self._handover = None
        self._settled.set()
        return failure

    async def _retire(self, link: BackendLink) -> None:
        """Its last audio may be slow to arrive, if it has sent much that waits to be played."""
        await link.output_ended(CLOSE_TIMEOUT)
        link.finish(HANDED_OVER)

    def _ending(self) -> bool:
        # A backend may close its link as soon as it has been released.
        released = self._handover and self._handover.missed is not None
        lost = self._live and self._live.closed and not released
        return bool(self._call.reason or self._hanging_up or lost)

    def _set_acknowledging(self, on: bool) -> None:
        session = self._call.session
        if session.agreement and session.agreement.data and not self._call.reason:
            session.set_acknowledging(on)
            self._call.port.wake(session)

    def _open(self, backend: str, role: Role) -> BackendLink:
        call, url = self._call, self._shared.backends()[backend]
        shared, agreement = self._shared, call.session.agreement
        link = BackendLink(backend, role, self._player, self, shared.metrics, shared.allowance)
        data = agreement.data if agreement else None
        start = protocol.Start(
            *(call.id, link.id, role, call.instant, call.context, self._client()),
            audio=self._track is not None,
            opus=self._track.codecs[0].parameters if self._track else "",
            revision=protocol.REVISION,
            api=call.api,
            session=dict(call.session_config) if call.api else None,
            max_message=min(data.max_message_size or _ANY_SIZE, _ANY_SIZE) if data else 0,
        )
        link.send_event(start)
        for channel in self._channels.values():
            _announce(link, channel)
        if call.session.transport.connected:
            self._announce_connected(link)
        self._links = [*self._links, link]
        self._tasks.create_task(self._run_link(link, url))
        return link

    async def _run_link(self, link: BackendLink, url: str) -> None:
        self._running.add(link)
        await link.run(url, self._track is not None, self._shared.audio_pool)
        self._running.discard(link)
        self._links = [other for other in self._links if other is not link]
        if link is not self._live:
            return
        self._wake_handover()
        await self._settled.wait()
        if link is not self._live:
            return
        if link.state is not LinkState.FAILED:
            self._hang_up(link)
            return
        if self._call.reason and not self._call.reason.error:
            log.warning("call %s: the backend may not have had its last messages", self._call.id)
        with suppress(aio.CallEnded):  # Only a verified client can be told the cause.
            await self._call.connected()
        self._call.abort(_BACKEND_LOST)

    def _wake_handover(self) -> None:
        if self._handover:
            self._handover.old.wake()
            self._handover.new.wake()

    def _hang_up(self, link: BackendLink) -> None:
        if not self._hanging_up:
            self._hanging_up = self._tasks.create_task(self._say_farewell(link))
            self._wake_handover()

    async def _say_farewell(self, link: BackendLink) -> None:
        """Hang up once the client has been sent all the audio and messages that wait for it."""
        if not link.error:
            await link.output_ended(CLOSE_TIMEOUT)
            while not (self._player.idle or self._call.reason):
                await asyncio.sleep(0.02)
        if not await self._outbox.drain(SLOW_CLIENT_TIMEOUT):
            self._call.abort(_UNDELIVERED)
        with suppress(aio.CallEnded):  # The backend learns it from `end`.
            if link.error:
                await self._call.connected()
                await self._call._shut_down(link.error)
            else:
                await self._call.close()

    async def _finish(self, reason: Reason) -> None:
        self._outbox.stop()
        self._player.sources.clear()
        for link in self._running:
            link.end_output()
            link.resume_commands()
        self._wake_handover()
        await self._settled.wait()
        if self._pumps:  # The client's last messages.
            await asyncio.wait(self._pumps, timeout=LINGER)
        if unread := any(not pump.done() for pump in self._pumps):
            log.warning("call %s: the backend did not read its last messages", self._call.id)
        cut = unread or self._outbox.backlog.items
        for link in self._links:
            link.finish(_UNDELIVERED if cut and not reason.error else reason)

    def _add_channel(self, channel: aio.Channel) -> None:
        self._channels[_number(channel)] = channel
        opener, request = self._outbox.requests.pop(channel, (None, None))
        for link in self._links:
            _announce(link, channel, request if link is opener else None)
        self._pumps.add(pump := self._tasks.create_task(self._pump(channel)))
        pump.add_done_callback(self._pumps.discard)

    async def _pump(self, channel: aio.Channel) -> None:
        number = _number(channel)
        with suppress(aio.CallEnded):  # `channel_closed` or `end` tells the backend why.
            async for message in channel:
                await self._wait_for_turn()
                early = isinstance(message, EarlyMessage) or None
                for link in self._links:
                    if link is self._live or link.role == "shadow":
                        link.send_event(
                            protocol.Received(number, link is self._live, message, early)
                        )
                await asyncio.sleep(0)
        await self._wait_for_turn()
        if self._channels.get(number) is channel and not self._call.reason:
            del self._channels[number]
            error = reason.code if (reason := channel.reason) and reason.error else None
            for link in self._links:
                link.send_event(protocol.ChannelRemoved(number, error))

    async def _wait_for_turn(self) -> None:
        """Wait until the live backend can be given a message."""
        while True:
            if self._handover and self._handover.holding:
                await self._settled.wait()
            elif (live := self._live) and live.congested:
                await live.until(lambda: not live.congested)
            else:
                return

    def _on_media(self, mid: str, packet: RtpPacket) -> None:
        if mid != self._mid or not packet.payload:
            return
        frame = _pack_input(_LIVE, packet.sequence, packet.timestamp) + packet.payload
        live, handover = self._live, self._handover
        if handover and handover.missed is not None:
            live = handover.new
            handover.missed.append(frame)
        for link in self._links:
            if link is live:
                link.send_audio(frame)
            elif link.role == "shadow":
                link.send_audio(_COPY + frame[1:])

    def _on_event(self, event: events.SessionEvent) -> None:
        if isinstance(event, events.Connected):
            self._call.on_event = None  # Nothing later matters here, and each frame is an event.
            for link in self._links:
                self._announce_connected(link)
        if isinstance(event, events.Connected | events.EarlyWritable):
            self._player.wake()

    def _announce_connected(self, link: BackendLink) -> None:
        used = self._call.features
        link.send_event(
            protocol.Verified(
                self._client(),
                used.sped,
                used.snap,
                used.dtls_version,
                used.group,
                used.post_quantum,
                used.psk or None,
                used.zero_rtt or None,
            )
        )

    def _client(self) -> str | None:
        path = self._call.session.transport.path
        return format_address(path.remote) if path else None


def _announce(link: BackendLink, channel: aio.Channel, request: int | None = None) -> None:
    info = channel.info
    link.send_event(protocol.ChannelAdded(_number(channel), info.label, info.protocol, request))


def _number(channel: aio.Channel) -> int:
    assert channel.id is not None, "the roles are agreed before a call starts"
    return channel.id
