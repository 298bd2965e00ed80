"""One call and its backends: the one that speaks, a standby during a handover, and a shadow."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from instant_connect.backend import protocol
from instant_connect.backend.protocol import Command, HandOver, Input, Released, Send
from instant_connect.server import ServerCall
from instant_connect.transceiver.link import CLOSE_TIMEOUT, BackendLink, LinkState, Role
from instant_connect.transceiver.metrics import TransceiverMetrics
from instant_connect.transceiver.pacer import Pacer, Player
from warp import aio, events
from warp.reason import Reason
from warp.rtp import RtpPacket
from warp.wire import format_address

WARM_UP_TIMEOUT = 30.0
RELEASE_TIMEOUT = 2.0

_LIVE, _COPY = int(Input.LIVE), int(Input.COPY)
_pack_input = protocol.INPUT.pack
_HANDED_OVER = Reason("handed-over", "another backend has the call", error=False)
_NOT_READY = Reason("handover-failed", "the standby did not become ready")
_BACKEND_LOST = Reason("backend-lost", "the backend could not be reached, or broke its link")


class HandoverFailed(Exception):
    """The call stays with the backend that it had. The message says why."""


@dataclass(frozen=True, slots=True)
class Shared:
    """What all the calls of a transceiver use."""

    http: aiohttp.ClientSession
    pacer: Pacer
    metrics: TransceiverMetrics
    backends: Callable[[], Mapping[str, str]]


class Bridge:
    def __init__(self, call: ServerCall, shared: Shared) -> None:
        self._call = call
        self._shared = shared
        self._track = call.audio
        self._mid = self._track.mid if self._track else None
        self._player = Player(shared.pacer, self._track, lambda: call.session.transport.connected)
        self._tasks = asyncio.TaskGroup()
        self._channels: dict[int | None, aio.Channel] = {}
        self._pumps: set[asyncio.Task[None]] = set()
        self._links: list[BackendLink] = []
        self._live: BackendLink | None = None
        """The link whose input is live. The others get copies."""
        self._handover: asyncio.Task[str | None] | None = None
        self._settled = asyncio.Event()
        """Clear while one backend has been released and the next is not yet active."""
        self._settled.set()
        call.on_media, call.on_event = self._on_media, self._on_event

    @property
    def backend(self) -> str | None:
        return self._live.backend if self._live else None

    async def run(self, shadow: bool) -> None:
        async with self._tasks:
            self._make_live(self._open("primary", "primary"))
            if shadow:
                self._open("shadow", "shadow")
            async for channel in self._call.channels():
                self._channels[channel.id] = channel
                for link in self._links:
                    _announce(link, channel)
                self._pumps.add(pump := self._tasks.create_task(self._pump(channel)))
                pump.add_done_callback(self._pumps.discard)
            reason = await self._call.wait_closed()
            self._player.sources.clear()
            if self._pumps:  # The client's last messages.
                await asyncio.wait(self._pumps, timeout=CLOSE_TIMEOUT)
            for link in self._links:
                link.finish(reason)

    def hand_over(self, backend: str) -> asyncio.Task[str | None]:
        """Begin a handover. The task's result is None, or why it failed later."""
        if backend not in self._shared.backends():
            raise HandoverFailed(f"the fleet file has no backend {backend[:80]!r}")
        if self._handover:
            raise HandoverFailed("a handover is under way")
        if self._call.reason or self._live is None or self._live.closed:
            raise HandoverFailed("the call is ending")
        standby = self._open(backend, "standby")
        self._handover = self._tasks.create_task(self._hand_over(self._live, standby))
        return self._handover

    async def _hand_over(self, old: BackendLink, new: BackendLink) -> str | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(WARM_UP_TIMEOUT):
                await new.until(lambda: new.ready)
        failure = None
        if new.ready and not self._call.reason:
            await self._switch(old, new)
        else:
            failure = _NOT_READY.message
            new.finish(_NOT_READY)
            old.send_event(protocol.NotHandedOver(failure))
        self._shared.metrics.handovers.labels("failed" if failure else "done").inc()
        self._handover = None
        return failure

    async def _switch(self, old: BackendLink, new: BackendLink) -> None:
        # Nothing is awaited among these lines, so each frame and message is live for exactly one.
        self._settled.clear()
        self._links = [link for link in self._links if link is not old]
        self._make_live(new)
        old.answer = None
        old.send_event(protocol.Release())
        old.end_input()
        with suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_TIMEOUT):
                await old.until(lambda: isinstance(old.answer, Released) and old.source.ended)
        state = old.answer.state if isinstance(old.answer, Released) else None
        old.role, new.role = "shadow", "primary"
        old.end_output()
        old.finish(_HANDED_OVER)
        new.send_event(protocol.Activate(state))
        self._settled.set()

    def _make_live(self, link: BackendLink) -> None:
        self._live = link
        self._player.sources.append(link.source)

    def _open(self, backend: str, role: Role) -> BackendLink:
        call, url = self._call, self._shared.backends()[backend]
        link = BackendLink(backend, role, self._player, self._shared.metrics, self._on_command)
        client, audio = self._client(), self._track is not None
        link.send_event(
            protocol.Start(call.id, link.id, role, call.instant, call.context, client, audio)
        )
        for channel in self._channels.values():
            _announce(link, channel)
        if call.session.transport.connected:
            self._announce_connected(link)
        self._links = [*self._links, link]
        self._tasks.create_task(self._run_link(link, url))
        return link

    async def _run_link(self, link: BackendLink, url: str) -> None:
        await link.run(self._shared.http, url, audio=self._track is not None)
        self._links = [other for other in self._links if other is not link]
        if link is self._live and self._handover:
            await asyncio.wait([self._handover])  # The standby may yet save the call.
        if link is self._live and link.state is LinkState.FAILED:
            self._call.abort(_BACKEND_LOST)
        elif link is self._live:
            await self._hang_up()

    async def _hang_up(self) -> None:
        """Once the client has been sent all the audio and messages that wait for it."""
        while not (self._player.idle or self._call.reason):
            await asyncio.sleep(0.02)
        await self._call.close()

    async def _pump(self, channel: aio.Channel) -> None:
        number = _number(channel)
        async for message in channel:
            while not self._settled.is_set() or (self._live and self._must_wait(self._live)):
                await self._settled.wait()
                await self._room()
            for link in self._links:
                link.send_event(protocol.Received(number, link is self._live, message))
            await asyncio.sleep(0)
        if self._channels.get(channel.id) is channel and not self._call.reason:
            del self._channels[channel.id]
            for link in self._links:
                link.send_event(protocol.ChannelRemoved(number))

    def _must_wait(self, link: BackendLink) -> bool:
        return link.congested or (link.closed and self._handover is not None)

    async def _room(self) -> None:
        live = self._live
        if live and live.closed and self._handover:
            await asyncio.wait([self._handover])
        elif live:
            await live.until(lambda: not live.congested)

    async def _on_command(self, link: BackendLink, command: Command) -> None:
        if link.role != "primary":
            return  # A shadow can run the same program as the primary, and changes nothing.
        try:
            match command:
                case Send() if channel := self._channels.get(command.channel):
                    await channel.send(command.message, early=command.early)
                case Send():
                    link.refuse(f"the call has no channel {command.channel}")
                case HandOver():
                    self.hand_over(command.backend)
                case _:
                    link.refuse("the call is already accepted")
        except HandoverFailed as error:
            link.send_event(protocol.NotHandedOver(str(error)))
        except aio.CallEnded:
            pass  # The backend could not have known, and is about to be told.
        except ValueError as error:
            link.refuse(str(error))

    def _on_media(self, mid: str, packet: RtpPacket) -> None:
        if mid == self._mid and packet.payload:
            for link in self._links:
                kind = _LIVE if link is self._live else _COPY
                header = _pack_input(kind, packet.sequence, packet.timestamp)
                link.send_audio(header + packet.payload)

    def _on_event(self, event: events.SessionEvent) -> None:
        if type(event) is events.MediaReceived:
            return
        if isinstance(event, events.Connected):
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
            )
        )

    def _client(self) -> str | None:
        path = self._call.session.transport.path
        return format_address(path.remote) if path else None


def _announce(link: BackendLink, channel: aio.Channel) -> None:
    link.send_event(protocol.ChannelAdded(_number(channel), channel.label, channel.info.protocol))


def _number(channel: aio.Channel) -> int:
    assert channel.id is not None, "the roles are agreed before a call starts"
    return channel.id
