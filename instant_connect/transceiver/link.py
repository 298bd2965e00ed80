"""One call's two sockets to one backend. Nothing that a caller uses here waits for the network.

Each has its own flow control, so a backend that stops reading fills only that call's queues.

    DIALLING --accept--> ACCEPTED --the audio socket--> OPEN
    any of those --`finish`, or the backend closes--> CLOSING --> CLOSED
    any of those --a socket breaks, or time runs out--> FAILED

Events are queued from the start, and none is taken from CLOSING on. What the backend may do is
another matter, which its role and `source` decide.
"""

import asyncio
import errno
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

import picows
from yarl import URL

from instant_connect.fleet import protocol, websocket
from instant_connect.fleet.backlog import Allowance, Backlog
from instant_connect.fleet.link_socket import CLEAN, FAILURE, NORMAL, LinkSocket
from instant_connect.fleet.protocol import (
    Accept,
    Command,
    Ended,
    Error,
    Event,
    Input,
    Output,
    Pause,
    Ready,
    Released,
    Role,
    Unread,
)
from instant_connect.transceiver.audio_pool import AudioPool
from instant_connect.transceiver.metrics import TransceiverMetrics
from instant_connect.transceiver.playout import MAX_QUEUED, Playout, Source
from warp._admission import shortage
from warp.aio.inbox import Signal
from warp.aio.lifetime import APPLICATION_ERROR, CANCELLED, INTERRUPTED
from warp.reason import Reason
from warp.text import printable
from warp.wire import DecodeError

CONNECT_TIMEOUT = 10.0
"""For the backend's `accept` and both sockets."""
CLOSE_TIMEOUT = 2.0
"""For the audio socket to close after the event socket."""
LINGER = 600.0
"""For a backend to read its last events, which the client was told had arrived."""
MAX_INPUT = 100
"""Frames that wait for a socket which takes no more. A further one replaces the oldest."""
MAX_FIRST_INPUT = 500
"""The same until it opens, since a client may begin with all that was said since the click."""
MAX_AHEAD = 16 << 20
"""Bytes of audio that are read from a backend while its source is full."""
EVENTS_HIGH_WATER = 256 << 10
"""With more bytes of events waiting, the client's messages are left unread, which slows it."""
MAX_EVENTS = 4 << 20
"""With more, the link is given up. Only a copy's reader, or a flood of errors, gets that far."""
MAX_UNREAD = 16 << 20
"""Bytes of `unread` events that a backend may give back in one handover."""

_DECLARED = {reason.code: reason for reason in (APPLICATION_ERROR, CANCELLED, INTERRUPTED)}
"""What a backend may name in a close frame, for the client to hear in place of `backend-lost`."""


class LinkState(Enum):
    DIALLING = auto()
    ACCEPTED = auto()
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()
    FAILED = auto()


_WORKING = (LinkState.DIALLING, LinkState.ACCEPTED, LinkState.OPEN)


class CommandSink(Protocol):
    """What takes the backend's commands that are about the call, and not about the link."""

    def on_accept(self, link: "BackendLink") -> None: ...
    def has_room(self, link: "BackendLink") -> bool: ...
    def take(self, link: "BackendLink", command: Command, size: int) -> None: ...


class BackendLink:
    def __init__(
        self,
        backend: str,
        role: Role,
        player: Playout,
        commands: CommandSink,
        metrics: TransceiverMetrics,
        allowance: Allowance,
    ) -> None:
        self.id = secrets.token_hex(12)
        self.backend = backend
        self.role = role
        self.state = LinkState.DIALLING
        self.unread: Backlog[Unread] = Backlog(MAX_UNREAD)
        """The messages that the backend gave back in answer to `pause`."""
        self.error: Reason | None = None
        """The failure that the backend named when it closed the link."""
        self.messages = 0
        """How many of the backend's have been taken for the client."""
        self._answer: Ready | Released | None = None
        self._answers_owed = int(role == "standby")
        """Answers come in the order of the requests, so only the last one is of any use."""
        self._end_owed = False
        """Whether the backend has yet to answer our audio `END` with its own."""
        self._stale_ends = 0
        """How many `END`s are still to come from handovers that failed."""
        self._player = player
        self._commands = commands
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._dialled = self._loop.time()
        self._accept = Accept()
        self._lifetime: asyncio.Timeout | None = None
        self._changed = Signal()
        self._events = LinkSocket(
            protocol.EVENTS, self._take_event, lambda: commands.has_room(self), self._on_change
        )
        self._audio = LinkSocket(
            protocol.AUDIO,
            self._take_audio,
            self._has_room,
            self._on_change,
            Backlog(MAX_AHEAD, allowance),
        )
        self._events.on_unsent, self._audio.on_unsent = self._bound_events, self._bound_input
        self.source = Source(self.send_event, self._audio.resume)
        """Its audio, which is discarded until the source is one of the player's."""
        self.send_audio = self._audio.send
        self.resume_commands = self._events.resume

    @property
    def closed(self) -> bool:
        return self.state in (LinkState.CLOSED, LinkState.FAILED)

    @property
    def working(self) -> bool:
        """Whether it still takes events."""
        return self.state in _WORKING

    @property
    def revision(self) -> int:
        """The revision of the protocol that the backend speaks."""
        return self._accept.revision

    @property
    def congested(self) -> bool:
        return self._events.unsent_bytes > EVENTS_HIGH_WATER and not self.closed

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on this link's state, or for the link to close."""
        while not (condition() or self.closed):
            await self._changed.wait()

    async def output_ended(self, timeout: float) -> None:
        """Wait for the backend's last frame. The time counts only while none is set aside, and
        while waiting could leave the client in silence: a long reply may be slow to arrive."""
        while not (self.source.ended or self.closed):
            set_aside = bool(self._audio.backlog.items)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.until(lambda: self.source.ended)
            if not (set_aside or self._audio.backlog.items or self.source.seconds > timeout):
                self.end_output()

    def send_event(self, event: Event) -> None:
        if self.working:
            self._events.send(protocol.encode(event))

    async def ask(
        self, request: Event | None, timeout: float, give_up: Callable[[], object]
    ) -> Ready | Released | None:
        """Send a handover's request, and wait for the answer. With None, wait for a standby's."""
        if request:
            self._answers_owed, self._answer = self._answers_owed + 1, None
            if isinstance(request, Pause):
                self.unread.clear()
            self.send_event(request)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.until(
                    lambda: give_up() or (self._answer and self.state is not LinkState.ACCEPTED)
                )
        return self._answer if request or self.state is LinkState.OPEN else None

    def wake(self) -> None:
        """Make `until` and `ask` test their conditions again."""
        self._changed.notify()

    def start_output(self) -> None:
        """Play this backend's audio, after that of the earlier ones."""
        if self.source not in self._player.sources:
            self._player.sources.append(self.source)

    def restart_output(self) -> None:
        """Undo `end_input`, and the end of the output with which the backend answers it."""
        self._stale_ends, self._end_owed = self._stale_ends + self._end_owed, False
        if self.working and self._audio.opened and not self._audio.finished:
            self.source.ended = False
            self.start_output()

    def end_input(self) -> None:
        self._end_owed = True
        self.send_audio(bytes([Input.END]))

    def end_output(self) -> None:
        """Play what the source has, and take no more."""
        if not self.source.ended:
            self.source.ended = True
            self._audio.resume()
            self._player.wake()
            self._changed.notify()

    def refuse(self, why: str, request: int | None = None) -> None:
        self._metrics.errors.inc()
        self.send_event(Error(why, request))

    def finish(self, reason: Reason) -> None:
        """Send what is queued and then `end`, if the backend takes them in time; then close."""
        self.send_event(
            Ended(reason.code, reason.message, reason.error, reason.remote, self.messages)
        )
        self.end_output()
        if self.working:
            if self.state is not LinkState.DIALLING:
                self._limit_life(LINGER)
            self.state = LinkState.CLOSING
            self._events.close()
            self._audio.close()

    async def run(self, url: str, audio: bool, pool: AudioPool) -> None:
        """Returns when the link has closed, for whatever reason."""
        try:
            with self._metrics.links.labels(self.backend).track_inprogress():
                async with asyncio.timeout(CONNECT_TIMEOUT) as self._lifetime:
                    await self._converse(URL(url), audio, pool)
        except (picows.WSError, OSError, ValueError) as error:
            why, self._lifetime = self._explain(error), None
            self._fail(why)
        finally:
            self._lifetime = None
            orderly = self.state is LinkState.CLOSING and self._events.close_code in CLEAN
            if self.state is not LinkState.FAILED:
                self.state = LinkState.CLOSED
            for socket in self._audio, self._events:
                socket.abort(NORMAL if orderly else FAILURE)
            self.end_output()
            self._changed.notify()

    async def _converse(self, url: URL, audio: bool, pool: AudioPool) -> None:
        await websocket.connect(self._events, url.update_query(link=self.id))
        await self.until(lambda: self.state is not LinkState.DIALLING or self._events.finished)
        if self.state is LinkState.DIALLING:
            self._fail("its first event was not accept")
        if self.state is LinkState.ACCEPTED and audio:
            try:
                await self._connect_audio(URL(self._accept.audio_url or url), pool)
            except (picows.WSError, OSError):
                if not self._events.disconnected:  # Otherwise the backend has already hung up.
                    raise
                self.end_output()
        else:
            self.end_output()
        if self.state is LinkState.ACCEPTED:
            self.state = LinkState.OPEN
            self._limit_life(None)
            self._changed.notify()
        await self.until(lambda: self._events.finished)
        if self.state is LinkState.OPEN:  # A farewell may still be on its way by the other socket.
            self.state = LinkState.CLOSING
            await self.output_ended(CLOSE_TIMEOUT)

    async def _connect_audio(self, url: URL, pool: AudioPool) -> None:
        """A shared socket outlives any one call, and a proxy that limits the age of connections
        would cut off new calls with it. So it is used only where the backend sees our address."""
        accept, audio = self._accept, self._audio
        own = websocket.address_of(self._events, peer=False)
        if accept.shared_audio and own and _plain(own) == _plain(accept.peer or ""):
            await pool.join(url.update_query(shared=accept.shared_audio), self.id, audio)
            await self.until(lambda: audio.opened or audio.disconnected)
        else:
            await websocket.connect(audio, url.update_query(link=self.id))

    def _explain(self, error: Exception) -> str:
        """An exception's text can hold the URL, and that a secret."""
        if self._lifetime and self._lifetime.expired():
            return f"it did not accept the call in {CONNECT_TIMEOUT:g} s"
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            shortage.report("descriptors", f"cannot dial a backend: {error.strerror}")
            self._loop.call_later(1, shortage.clear, "descriptors")
        status = getattr(getattr(error, "response", None), "status", "")
        return f"{type(error).__name__} {getattr(error, 'strerror', None) or status}"

    def _on_change(self) -> None:
        events, audio = self._events, self._audio
        name, socket = ("event", events) if events.disconnected else ("audio", audio)
        if socket.timed_out:
            self._fail("it does not answer pings")
        elif socket.close_code == FAILURE and socket.close_text in _DECLARED:
            self.error = _DECLARED[socket.close_text]
        elif socket.disconnected and socket.close_code not in CLEAN:
            self._fail(f"its {name} socket closed with code {socket.close_code}")
        if self._audio.finished:
            self.end_output()
        self._changed.notify()

    def _take_event(self, data: bytes | None) -> None:
        try:
            if data is None:
                raise DecodeError("an event must be a text message")
            command = protocol.decode_command(data)
        except DecodeError as error:
            if self.state is LinkState.DIALLING:
                self._fail(str(error))
            self.refuse(str(error))
            return
        if self.state is LinkState.DIALLING:
            self._take_accept(command)
        elif isinstance(command, Ready | Released):
            self._take_answer(command)
        elif isinstance(command, Unread):
            self.unread.put(command, len(data))
            if self.unread.full:
                self._fail("it gave back too many messages")
        elif self.working:
            self._commands.take(self, command, len(data))
        self._changed.notify()

    def _take_answer(self, answer: Ready | Released) -> None:
        if self._answers_owed == 1:
            self._answer = answer
        self._answers_owed = max(0, self._answers_owed - 1)
        if self._answers_owed:
            self.unread.clear()

    def _take_accept(self, command: Command) -> None:
        if not isinstance(command, Accept):
            self._fail("its first event was not accept")
            return
        self.state, self._accept = LinkState.ACCEPTED, command
        self._commands.on_accept(self)
        self._metrics.accept.observe(self._loop.time() - self._dialled)
        if command.live:
            self.source.liveness.declare(since=self._dialled)

    def _has_room(self) -> bool:
        source = self.source
        return len(source.queue) < MAX_QUEUED or source.ended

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
        elif item is Output.END and self._stale_ends:
            self._stale_ends -= 1
        elif item is Output.END:
            self._end_owed = False
            self.end_output()
        else:
            # What an earlier backend left unplayed is silenced too, but not a later one's.
            for earlier in self._player.sources:
                earlier.queue.clear()
                if earlier is source:
                    break
                earlier.ended = True
                earlier.on_room()

    def _bound_input(self) -> None:
        if len(self._audio.unsent) > (MAX_INPUT if self._audio.opened else MAX_FIRST_INPUT):
            self._audio.pop_unsent()
            self._metrics.dropped.inc()

    def _bound_events(self) -> None:
        if self._events.unsent_bytes > MAX_EVENTS:
            self._fail("it does not read its events")

    def _limit_life(self, seconds: float | None) -> None:
        if self._lifetime and not self._lifetime.expired():
            self._lifetime.reschedule(None if seconds is None else self._loop.time() + seconds)

    def _fail(self, why: str) -> None:
        if self.working:
            self.state = LinkState.FAILED
            self._limit_life(0)
            self._metrics.failed(self.backend, printable(why))


def _plain(address: str) -> str:
    """Without brackets, or the prefix that a dual-stack socket gives to an IPv4 address."""
    return re.sub(r"^\[?(::ffff:)?|\]", "", address.lower())
