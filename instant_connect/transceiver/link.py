"""One call's two WebSockets to one backend. Nothing that a caller uses here waits for the network.

Each call has its own connections, so a backend that stops reading fills only that call's queues.

    OPENING --accept, and the audio socket--> OPEN --`finish`, or the backend closes--> CLOSING
    OPENING, OPEN --a socket breaks, or time runs out--> FAILED        CLOSING --> CLOSED

Events are queued from the start, and none is taken from CLOSING on. What the backend may do is
another matter, which its role and `source` decide.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Literal

import aiohttp
import picows
from yarl import URL

from instant_connect.backend import protocol
from instant_connect.backend.protocol import (
    Accept,
    Command,
    Ended,
    Error,
    Event,
    Input,
    Output,
    Ready,
    Released,
)
from instant_connect.transceiver.audio import AudioSocket, tls_context
from instant_connect.transceiver.metrics import TransceiverMetrics
from instant_connect.transceiver.pacer import MAX_QUEUED, Player, Source
from warp.aio.inbox import Inbox, Signal
from warp.reason import Reason
from warp.text import printable
from warp.wire import DecodeError

Role = Literal["primary", "standby", "shadow"]
_Socket = aiohttp.ClientWebSocketResponse

CONNECT_TIMEOUT = 10.0
"""For the backend's `accept` and both sockets."""
CLOSE_TIMEOUT = 2.0
HEARTBEAT = 20.0
EVENTS_HIGH_WATER = 256 << 10
"""With more bytes of events waiting, the client's messages are left unread, which slows it."""
MAX_EVENTS = 4 << 20
"""With more, the link is given up. Only a copy's reader, or a flood of errors, gets that far."""

_CLEAN = (1000, 0)
"""Close codes: the normal one, and none at all, which is what JavaScript's `close()` sends."""

log = logging.getLogger(__name__)


class LinkState(Enum):
    OPENING = auto()
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()
    FAILED = auto()


class _Broken(Exception):
    """The backend broke the protocol, or closed a socket too soon."""


class BackendLink:
    """`on_command` gets the backend's events that are about the call and not about this link."""

    def __init__(
        self,
        backend: str,
        role: Role,
        player: Player,
        metrics: TransceiverMetrics,
        on_command: Callable[["BackendLink", Command], Awaitable[None]],
    ) -> None:
        self.id = secrets.token_hex(12)
        self.backend = backend
        self.role = role
        self.state = LinkState.OPENING
        self.source = Source(self.send_event, self._notify)
        """Its audio, which is discarded until the source is one of the player's."""
        self.answer: Ready | Released | None = None
        """The backend's latest word in a handover."""
        self._player = player
        self._metrics = metrics
        self._on_command = on_command
        self._events: Inbox[bytes] = Inbox()
        self._event_bytes = 0
        self._audio = AudioSocket(self._take_audio, self._has_room, self._on_dropped)
        self.send_audio = self._audio.send
        self._changed = Signal()
        self._lifetime: asyncio.Timeout | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def closed(self) -> bool:
        return self.state in (LinkState.CLOSED, LinkState.FAILED)

    @property
    def ready(self) -> bool:
        """Whether a standby can take the call."""
        return self.state is LinkState.OPEN and isinstance(self.answer, Ready)

    @property
    def congested(self) -> bool:
        return self._event_bytes > EVENTS_HIGH_WATER and not self.closed

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on this link's state, or for the link to close."""
        while not (condition() or self.closed):
            await self._changed.wait()

    def send_event(self, event: Event) -> None:
        if self._events.ended:
            return
        text = protocol.encode(event)
        self._event_bytes += len(text)
        self._events.put(text)
        if self._event_bytes > MAX_EVENTS:
            self._fail("it does not read its events")
            self._close_within(0)

    def end_input(self) -> None:
        self.send_audio(bytes([Input.END]))

    def refuse(self, why: str) -> None:
        self._metrics.errors.inc()
        self.send_event(Error(why))

    def finish(self, reason: Reason) -> None:
        """Send what is queued and then `end`, if the backend takes them soon; then close."""
        if not self._events.ended:
            self.send_event(Ended(reason.code, reason.message))
            self._close_within(CLOSE_TIMEOUT)

    async def run(self, http: aiohttp.ClientSession, url: str, audio: bool) -> None:
        """Returns when the link has closed, for whatever reason."""
        try:
            with self._metrics.links.labels(self.backend).track_inprogress():
                async with asyncio.timeout(CONNECT_TIMEOUT) as self._lifetime:
                    await self._converse(http, URL(url), audio)
        except* TimeoutError:
            self._fail(f"it did not accept the call in {CONNECT_TIMEOUT:g} s")
        except* (_Broken, DecodeError) as errors:
            self._fail(str(errors.exceptions[0]))
        except* (aiohttp.ClientError, picows.WSError, OSError, ValueError) as errors:
            # Their text can hold the URL, and that a secret.
            error = errors.exceptions[0]
            detail = getattr(error, "strerror", None) or getattr(error, "status", "")
            self._fail(f"{type(error).__name__} {detail}")
        finally:
            self._lifetime = None
            if self.state is not LinkState.FAILED:
                self.state = LinkState.CLOSED
            self._events.end()
            self.end_output()

    def end_output(self) -> None:
        """Play what has arrived, and take no more."""
        self.source.ended = True
        self._player.wake()
        self._notify()

    async def _converse(self, http: aiohttp.ClientSession, url: URL, audio: bool) -> None:
        started = self._loop.time()
        async with (
            http.ws_connect(
                url.update_query(link=self.id),
                protocols=[protocol.EVENTS],
                heartbeat=HEARTBEAT,
                max_msg_size=protocol.MAX_EVENT,
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_TIMEOUT),
            ) as events,
            asyncio.TaskGroup() as tasks,
        ):
            workers = [tasks.create_task(self._write_events(events))]
            first = await events.receive()
            accept = protocol.decode_command(first.data) if isinstance(first.data, str) else None
            if not isinstance(accept, Accept):
                raise _Broken("its first event was not accept")
            self._metrics.accept.observe(self._loop.time() - started)
            if audio:
                url = URL(accept.audio_url) if accept.audio_url else url
                workers.append(tasks.create_task(self._carry_audio(url)))
            else:
                self.source.ended = True
                self._on_opened()
            await self._read_events(events)
            if events.close_code not in _CLEAN:
                raise _Broken(f"its event socket closed with code {events.close_code}")
            # A farewell may still be on its way by the other socket.
            self._close_within(CLOSE_TIMEOUT)
            await self.until(lambda: self.source.ended)
            for worker in workers:
                worker.cancel()

    async def _write_events(self, socket: _Socket) -> None:
        with suppress(ConnectionError):  # The reader learns why.
            async for text in self._events:
                await socket.send_frame(text, aiohttp.WSMsgType.TEXT)
                self._event_bytes -= len(text)
                self._notify()
            await socket.close()

    async def _read_events(self, socket: _Socket) -> None:
        async for message in socket:
            if message.type is aiohttp.WSMsgType.ERROR:
                return
            try:
                if not isinstance(message.data, str):
                    raise DecodeError("an event must be a text message")
                await self._take(protocol.decode_command(message.data))
            except DecodeError as error:
                self.refuse(str(error))
            await asyncio.sleep(0)  # A flood of events must not keep frames waiting.

    async def _take(self, command: Command) -> None:
        if isinstance(command, Ready | Released):
            self.answer = command
        else:
            await self._on_command(self, command)
        self._notify()

    async def _carry_audio(self, url: URL) -> None:
        url = url.update_query(link=self.id)
        await self._audio.run(url, self._on_opened, lambda: self.until(self._has_room))
        if self._audio.close_code not in _CLEAN:
            raise _Broken(f"its audio socket closed with code {self._audio.close_code}")
        self.end_output()

    def _on_dropped(self) -> None:
        if not self.closed:
            self._metrics.dropped.inc()

    def _has_room(self) -> bool:
        return len(self.source.queue) < MAX_QUEUED

    def _take_audio(self, data: bytes | None) -> None:
        source = self.source
        if source.ended or source not in self._player.sources:
            return
        try:
            if data is None:
                raise DecodeError("audio must be a binary message")
            item = protocol.decode_audio(data)
        except DecodeError as error:
            self.refuse(str(error))
            return
        if not isinstance(item, Output):
            self._player.put(source, item)
        elif item is Output.END:
            self.end_output()
        else:
            # What an earlier backend left unplayed is silenced too, but not a later one's.
            for earlier in self._player.sources:
                earlier.queue.clear()
                if earlier is source:
                    break

    def _on_opened(self) -> None:
        if self.state is LinkState.OPENING and self._lifetime and not self._lifetime.expired():
            self.state = LinkState.OPEN
            self._lifetime.reschedule(None)
        self._notify()

    def _close_within(self, seconds: float) -> None:
        self._events.end()
        if not self.closed:
            self.state = LinkState.CLOSING
        if self._lifetime and not self._lifetime.expired():
            self._lifetime.reschedule(self._loop.time() + seconds)

    def _fail(self, why: str) -> None:
        if self.state in (LinkState.OPENING, LinkState.OPEN):
            self.state = LinkState.FAILED
            self._metrics.failures.labels(self.backend).inc()
            log.warning("backend %s: %s", self.backend, printable(why))

    def _notify(self) -> None:
        self._changed.notify()


def session() -> aiohttp.ClientSession:
    """For all of a transceiver's links and requests."""
    connector = aiohttp.TCPConnector(limit=0, ssl=tls_context())
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
