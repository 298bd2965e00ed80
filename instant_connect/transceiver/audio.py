"""A call's audio WebSocket. A frame passes in either direction without waking a task.

It uses picows and not aiohttp, whose awaited messages cost more CPU for each frame.
"""

import asyncio
import base64
import functools
import logging
import ssl
from collections import deque
from collections.abc import Awaitable, Callable

import picows
from yarl import URL

from instant_connect.backend import protocol
from warp.aio.inbox import Inbox

MAX_INPUT = 100
"""Frames that wait for a socket which takes no more. A further one replaces the oldest."""
MAX_MESSAGE = 1 << 16

_BURST = 16
"""Messages taken from one backend before every other task has had a turn."""
_WRITE_BUFFER = 4096
_BINARY, _TEXT, _MORE, _CLOSE = (
    picows.WSMsgType.BINARY,
    picows.WSMsgType.TEXT,
    picows.WSMsgType.CONTINUATION,
    picows.WSMsgType.CLOSE,
)

# The link reports each failure once, and without the URL, which can hold a secret.
_silent = logging.Logger("picows", logging.CRITICAL)


class AudioSocket(picows.WSListener):
    """`take` gets each message in order, and only while `has_room()`; None stands for text.
    `on_dropped` is called when a message that waits to be sent makes room for a newer one."""

    def __init__(
        self,
        take: Callable[[bytes | None], None],
        has_room: Callable[[], bool],
        on_dropped: Callable[[], None],
    ) -> None:
        self.close_code = int(picows.WSCloseCode.ABNORMAL_CLOSURE.value)
        self._take = take
        self._on_dropped = on_dropped
        self._has_room = has_room
        self._transport: picows.WSTransport | None = None
        self._writer: picows.WSTransport | None = None
        """The transport, while it takes more."""
        self._unsent: deque[bytes] = deque(maxlen=MAX_INPUT)
        self._backlog: Inbox[bytes | None] = Inbox()
        self._paused = False
        self._burst = 0
        self._fragments = bytearray()
        self._binary = True

    def send(self, message: bytes) -> None:
        if self._writer:
            self._writer.send(_BINARY, message)
            return
        if len(self._unsent) == MAX_INPUT:
            self._on_dropped()
        self._unsent.append(message)

    async def run(
        self, url: URL, on_open: Callable[[], None], room: Callable[[], Awaitable[None]]
    ) -> None:
        """Connect, and return once the socket has closed and all its messages are taken."""
        try:
            transport = await self._connect(url)
            on_open()
            count = 0
            async for message in self._backlog:
                await room()
                self._take(message)
                if not self._backlog.items:
                    self._paused = False
                    transport.underlying_transport.resume_reading()
                elif (count := count + 1) % _BURST == 0:
                    await asyncio.sleep(0)
        finally:
            self._backlog.end()
            self._close(picows.WSCloseCode.OK)

    async def _connect(self, url: URL) -> picows.WSTransport:
        headers = {"Sec-WebSocket-Protocol": protocol.AUDIO}
        if url.user or url.password:
            login = f"{url.user or ''}:{url.password or ''}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        await picows.ws_connect(
            lambda: self,
            str(url.with_user(None)),
            ssl_context=tls_context() if url.scheme == "wss" else None,
            extra_headers=headers,
            websocket_handshake_timeout=None,
            max_frame_size=MAX_MESSAGE,
            max_redirects=0,
            read_buffer_init_size=2048,
            logger_name=_silent,
        )
        if self._transport is None:
            raise ConnectionResetError(0, "the audio socket closed during its handshake")
        return self._transport

    def _close(self, code: picows.WSCloseCode) -> None:
        self._writer = None
        if (transport := self._transport) and not transport.is_close_frame_sent:
            transport.send_close(code)
            # To wait for a backend that has stopped reading would keep the socket for ever.
            transport.disconnect(not transport.underlying_transport.get_write_buffer_size())

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        self._transport = transport
        transport.underlying_transport.set_write_buffer_limits(_WRITE_BUFFER)
        self.resume_writing()

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        self._writer = None
        self._backlog.end()

    def pause_writing(self) -> None:
        self._writer = None

    def resume_writing(self) -> None:
        self._writer = self._transport
        while self._writer and self._unsent:
            self._writer.send(_BINARY, self._unsent.popleft())

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if self._backlog.ended:
            return
        message: bytes | None = frame.get_payload_as_bytes()
        if frame.msg_type is not _BINARY or not frame.fin:
            if not self._assemble(frame):
                return
            message = bytes(self._fragments) if self._binary else None
            self._fragments.clear()
        if not self._paused and self._burst < _BURST and self._has_room():
            self._take(message)
        else:
            self._backlog.put(message)
            if not self._paused:
                self._paused = True
                transport.underlying_transport.pause_reading()
        self._burst = 0 if frame.last_in_buffer else self._burst + 1

    def _assemble(self, frame: picows.WSFrame) -> bool:
        """Take any frame but a whole binary message. Returns whether it ends a message."""
        kind = frame.msg_type
        if kind is _CLOSE:
            self.close_code = int.from_bytes(frame.get_payload_as_bytes()[:2])
            self._close(picows.WSCloseCode.OK)
        if kind not in (_BINARY, _TEXT, _MORE):
            return False
        if kind is not _MORE:
            self._binary = kind is _BINARY
        if len(self._fragments) + frame.payload_size > MAX_MESSAGE:
            self._backlog.end()
            self._close(picows.WSCloseCode.MESSAGE_TOO_BIG)
            return False
        self._fragments += frame.get_payload_as_bytes()
        return frame.fin


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Made once, since frames would wait while the system's certificates are read."""
    return ssl.create_default_context()
