"""The WebSocket under a `LinkSocket`.

It pings at a fixed pace, which keeps idle proxies open and shows that it lives even while it does
not read. It holds silence against the peer only while it is itself reading.

It uses picows and not aiohttp, whose awaited messages cost more CPU for each frame.
"""

import asyncio
import base64
import functools
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any

import picows
from yarl import URL

from instant_connect.fleet import protocol
from instant_connect.fleet.link_socket import BURST, LinkSocket
from warp.wire import format_address

PING_INTERVAL = 10.0
SILENT_PINGS = 3
"""A peer that must read is given up after this many intervals in which nothing came."""

_WRITE_BUFFER = 4096
_AUDIO_KERNEL_BUFFER = 32 << 10
"""One read takes all that the kernel has, and other calls wait while it is parsed. And left alone,
the kernel would keep minutes of stale audio for a reader that has stalled."""
_Kind = picows.WSMsgType

# Each failure is reported once by the socket's owner, and without the URL, which can hold a secret.
_OPTIONS: dict[str, Any] = {
    "logger_name": logging.Logger("picows", logging.CRITICAL),
    "enable_auto_pong": False,
    "read_buffer_init_size": 2048,
}


class WebSocket(picows.WSListener):
    """Becomes the wire of `owner` once the handshake is over."""

    transport: picows.WSTransport

    def __init__(self, owner: LinkSocket) -> None:
        self._owner = owner
        self._one_calls_audio = owner.subprotocol == protocol.AUDIO
        self._kind = _Kind.TEXT if owner.subprotocol == protocol.EVENTS else _Kind.BINARY
        self._max_message = protocol.MAX_MESSAGE[owner.subprotocol]
        self._writable = False
        self._owed_pong: bytes | None = None
        self._silent_pings = 0
        self._ping_timer: asyncio.TimerHandle | None = None
        self._burst = 0
        self._fragments = bytearray()
        self._fragments_kind = self._kind

    def set_reading(self, on: bool) -> None:
        stream = self.transport.underlying_transport
        if on:
            stream.resume_reading()
        else:
            stream.pause_reading()

    def send_close(self, code: int, reason: bytes) -> None:
        self._writable = False
        if not (self.transport.is_disconnected or self.transport.is_close_frame_sent):
            self.transport.send_close(picows.WSCloseCode(code), reason)

    def disconnect(self) -> None:
        if self._ping_timer:
            self._ping_timer.cancel()
        if not (transport := self.transport).is_disconnected:
            # To wait for a peer that has stopped reading would keep the socket for ever.
            transport.disconnect(not transport.underlying_transport.get_write_buffer_size())

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        self.transport, self._owner.wire = transport, self
        if self._owner.disconnected:  # It was aborted during the handshake.
            transport.disconnect(False)
            return
        stream = transport.underlying_transport
        stream.set_write_buffer_limits(_WRITE_BUFFER)
        if self._one_calls_audio:
            raw = stream.get_extra_info("socket")
            for buffer in socket.SO_RCVBUF, socket.SO_SNDBUF:
                raw.setsockopt(socket.SOL_SOCKET, buffer, _AUDIO_KERNEL_BUFFER)
        self._ping_timer = asyncio.get_running_loop().call_later(PING_INTERVAL, self._ping)
        self.resume_writing()

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        self._owner.disconnect()

    def pause_writing(self) -> None:
        self._writable = False
        self._owner.on_full()

    def resume_writing(self) -> None:
        if self._owner.disconnected or self._owner.wire is not self:
            return
        self._writable = True
        self._owner.on_writable(functools.partial(self.transport.send, self._kind))
        if self._owed_pong is not None and not self.transport.is_close_frame_sent:
            self.transport.send_pong(self._owed_pong)
        self._owed_pong = None

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if self._owner.disconnected:
            return
        self._silent_pings = 0
        message: bytes | None = frame.get_payload_as_bytes()
        if frame.msg_type is not self._kind or not frame.fin:
            if not self._assemble(frame):
                return
            message = bytes(self._fragments) if self._fragments_kind is self._kind else None
            self._fragments.clear()
        self._owner.on_message(message, self._burst >= BURST)
        self._burst = 0 if frame.last_in_buffer else self._burst + 1

    def _assemble(self, frame: picows.WSFrame) -> bool:
        """Take any frame but a whole message of the usual type. Returns whether it ends one."""
        kind, payload = frame.msg_type, frame.get_payload_as_bytes()
        if kind is _Kind.CLOSE:
            self._owner.on_close(payload)
        elif kind is _Kind.PING and self._writable:
            self.transport.send_pong(payload)
        elif kind is _Kind.PING:
            self._owed_pong = payload  # Only the latest needs an answer (RFC 6455 §5.5.3).
        elif len(self._fragments) + len(payload) > self._max_message:
            self._owner.disconnect(picows.WSCloseCode.MESSAGE_TOO_BIG.value)
        elif kind is not _Kind.PONG:
            if kind is not _Kind.CONTINUATION:
                self._fragments_kind = kind
            self._fragments += payload
            return frame.fin
        return False

    def _ping(self) -> None:
        self._ping_timer = asyncio.get_running_loop().call_later(PING_INTERVAL, self._ping)
        if self._writable:
            self.transport.send_ping()
        # A backend need not read a call's own audio socket, so that cannot be found dead.
        if self._one_calls_audio or not self.transport.underlying_transport.is_reading():
            return
        self._silent_pings += 1
        if self._silent_pings > SILENT_PINGS:
            self._owner.timed_out = True
            self._owner.disconnect()


async def connect(owner: LinkSocket, url: URL) -> None:
    headers = {"Sec-WebSocket-Protocol": owner.subprotocol}
    if url.user or url.password:
        login = f"{url.user or ''}:{url.password or ''}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    await picows.ws_connect(
        lambda: WebSocket(owner),
        str(url.with_user(None)),
        ssl_context=tls_context() if url.scheme == "wss" else None,
        extra_headers=headers,
        websocket_handshake_timeout=None,
        max_frame_size=protocol.MAX_MESSAGE[owner.subprotocol],
        max_redirects=5 if owner.subprotocol == protocol.EVENTS else 0,
        **_OPTIONS,
    )
    if owner.wire is None:
        raise ConnectionResetError(0, "the socket closed during its handshake")


async def listen(
    accept: Callable[[picows.WSUpgradeRequest], picows.WSUpgradeResponseWithListener],
    host: str,
    port: int,
    tls: ssl.SSLContext | None,
) -> asyncio.Server:
    return await picows.ws_create_server(
        accept, host, port, ssl=tls, max_frame_size=protocol.MAX_EVENT, backlog=1024, **_OPTIONS
    )


def address_of(owner: LinkSocket, *, peer: bool) -> str | None:
    """One end of a WebSocket's connection as `IP:PORT`, if it is still known."""
    assert isinstance(owner.wire, WebSocket)
    stream = owner.wire.transport.underlying_transport
    address = stream.get_extra_info("peername" if peer else "sockname")
    return format_address(address[:2]) if address else None


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Made once, since frames would wait while the system's certificates are read."""
    # `create_default_context` would log the links' keys if SSLKEYLOGFILE were set.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    return context
