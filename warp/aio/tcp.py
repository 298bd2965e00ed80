"""ICE over TCP (RFC 6544): connections that carry packets, each after its length (RFC 4571).

An accepted connection is a stranger until a call claims its addresses, which takes an authentic
check. Strangers are few, short-lived and may say little; when there are too many the oldest goes.

    accepted -> first bytes are a framed check -> stranger -> in use -> closed with its call
             -> anything else, or silence      -> passed on to another protocol, or closed

TCP must not make a call wait, so a packet that finds the write buffer full is lost, as on UDP.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from ssl import SSLContext
from typing import Any, cast

from warp._admission import shortage
from warp.aio._readers import add_reader, remove_reader
from warp.aio.tasks import TaskSet
from warp.wire import Address, Path, TcpAddress

ProtocolFactory = Callable[[], asyncio.BaseProtocol]

_BINDING_REQUEST = b"\x00\x01"
_MAX_FIRST_BYTE = 0x0F
"""A check is shorter than 4,096 bytes. TLS starts with 0x16, and HTTP with a letter."""
_ACCEPT_BATCH = 16
_ACCEPT_PAUSE = 0.25
_REDIAL_PAUSE = 1.0
_UNSENT_IN_KERNEL = 16 << 10
_WSAEMFILE = 10024
_EXHAUSTED = {errno.EMFILE, _WSAEMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


@dataclass(frozen=True, kw_only=True, slots=True)
class TcpLimits:
    connections: int = 20_000
    strangers: int = 256
    """Connections that no call has claimed; and as many again that have yet to say anything."""
    stranger_bytes: int = 64 << 10
    first_bytes_timeout: float = 2.0
    unused_timeout: float = 5.0
    """A connection that no call claims, or whose call has ended, goes within twice this."""
    write_buffer: int = 64 << 10


class Connections:
    """`deliver(data, remote, local)` gets each packet. `in_use(remote, local)` says whether a call
    has claimed those addresses, which are `TcpAddress`es."""

    def __init__(
        self,
        deliver: Callable[[bytes, Address, Address], object],
        in_use: Callable[[Address, Address], object],
        limits: TcpLimits | None = None,
    ) -> None:
        self.limits = limits or TcpLimits()
        self.on_broken: Callable[[Path], object] | None = None
        """Gets the path of a connection that we made, when the other side ends it."""
        self._deliver = deliver
        self._in_use = in_use
        self._loop = asyncio.get_running_loop()
        self._open: dict[Path, _Connection] = {}
        self._strangers: dict[_Connection, None] = {}
        self._silent: dict[socket.socket, tuple[asyncio.TimerHandle, Callable[[], None]]] = {}
        self._dialling: set[Path] = set()
        self._acceptors: list[_Acceptor] = []
        self._tasks = TaskSet()
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._open)

    def listen(
        self,
        sock: socket.socket,
        *,
        otherwise: ProtocolFactory | None = None,
        ssl: SSLContext | None = None,
    ) -> None:
        """`adopt` each connection to a bound socket, which is closed with these connections."""
        self._acceptors.append(_Acceptor(sock, partial(self.adopt, otherwise=otherwise, ssl=ssl)))

    def adopt(
        self,
        sock: socket.socket,
        *,
        otherwise: ProtocolFactory | None = None,
        ssl: SSLContext | None = None,
    ) -> None:
        """Take an accepted socket. If it is not ICE it goes, unread, to the protocol that
        `otherwise` makes, inside TLS if `ssl` is given."""
        sock.setblocking(False)
        if (first := _peek(sock)) is not None:  # It usually comes right behind the handshake.
            self._pass_on(sock, first, otherwise, ssl)
            return
        decide = partial(self._decide, sock, otherwise, ssl)
        if len(self._silent) >= self.limits.strangers:
            next(iter(self._silent.values()))[1]()
        self._silent[sock] = self._loop.call_later(self.limits.first_bytes_timeout, decide), decide
        add_reader(self._loop, sock, decide)

    def protocol(self) -> asyncio.Protocol:
        """For a connection that was accepted elsewhere, and is to carry nothing but ICE."""
        return _Connection(self)

    def send(self, data: bytes, remote: Address, local: Address) -> None:
        """Without a connection between these addresses, the packet is lost."""
        if connection := self._open.get((local, remote)):
            connection.send(data)

    def send_active(self, data: bytes, remote: Address, local: Address) -> None:
        """Like `send`, from an active candidate: a check opens the connection (RFC 6544 §7.1)."""
        path = local, remote
        if connection := self._open.get(path):
            connection.send(data)
        elif remote[1] < 1024 and remote[1] not in (80, 443):
            return  # As in browsers: a peer's description must not aim us at a system service.
        elif data[:2] == _BINDING_REQUEST and path not in self._dialling and not self._closed:
            self._dialling.add(path)
            self._tasks.spawn(self._dial(path, data))

    def close(self) -> None:
        self._closed = True
        while self._acceptors:
            self._acceptors.pop().close()
        while self._silent:
            sock, (timer, _) = self._silent.popitem()
            timer.cancel()
            remove_reader(self._loop, sock)
            sock.close()
        for connection in list(self._open.values()):
            connection.close()
        for pending in (*self._tasks, self._sweep_timer):
            if pending:
                pending.cancel()

    def _decide(
        self, sock: socket.socket, otherwise: ProtocolFactory | None, ssl: SSLContext | None
    ) -> None:
        self._silent.pop(sock)[0].cancel()
        remove_reader(self._loop, sock)
        self._pass_on(sock, _peek(sock), otherwise, ssl)

    def _pass_on(
        self,
        sock: socket.socket,
        first: bytes | None,
        otherwise: ProtocolFactory | None,
        ssl: SSLContext | None,
    ) -> None:
        if first and first[0] <= _MAX_FIRST_BYTE:
            _spawn_server(self._tasks, sock, self.protocol, None)
        elif otherwise and first != b"":
            _spawn_server(self._tasks, sock, otherwise, ssl)
        else:
            sock.close()

    async def _dial(self, path: Path, check: bytes) -> None:
        (host, _), remote = path
        try:
            async with asyncio.timeout(self.limits.unused_timeout):
                _, connection = await self._loop.create_connection(
                    lambda: _Connection(self, path), *remote, local_addr=(host, 0)
                )
            connection.send(check)
        except OSError:  # ICE will report that its checks had no answer.
            pass
        await asyncio.sleep(_REDIAL_PAUSE)
        self._dialling.discard(path)

    def _add(self, connection: "_Connection") -> bool:
        while len(self._strangers) >= self.limits.strangers:
            oldest = next(iter(self._strangers))
            if not self._claimed(oldest):
                oldest.close()
        if self._closed or len(self._open) >= self.limits.connections:
            return False
        if earlier := self._open.get(connection.path):
            earlier.close()
        self._open[connection.path] = connection
        self._strangers[connection] = None
        if not self._sweep_timer:
            self._sweep_timer = self._loop.call_later(self.limits.unused_timeout, self._sweep)
        return True

    def _remove(self, connection: "_Connection") -> None:
        if self._open.get(connection.path) is connection:
            del self._open[connection.path]
        self._strangers.pop(connection, None)

    def _claimed(self, connection: "_Connection") -> bool:
        local, remote = connection.path
        if claimed := bool(self._in_use(remote, local)):
            self._strangers.pop(connection, None)
        return claimed

    def _sweep(self) -> None:
        for connection in list(self._open.values()):
            if self._claimed(connection):
                connection.unused = False
            elif connection.unused:
                connection.close()
            else:
                connection.unused = True
        again = self._open and self._loop.call_later(self.limits.unused_timeout, self._sweep)
        self._sweep_timer = again or None


class _Connection(asyncio.Protocol):
    path: Path
    _transport: asyncio.Transport

    def __init__(self, owner: Connections, dialled: Path | None = None) -> None:
        self.unused = False
        """No call had claimed it at the last sweep."""
        self._owner = owner
        self._dialled = dialled
        self._received = 0
        self._partial = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        local, remote = (_address(transport.get_extra_info(n)) for n in ("sockname", "peername"))
        self.path = self._dialled or (local, remote)
        if not (remote[0] and self._owner._add(self)):
            self._transport.abort()
        elif sock := transport.get_extra_info("socket"):
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # Otherwise the kernel queues seconds of stale media for a slow path.
                if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
                    sock.setsockopt(socket.IPPROTO_TCP, option, _UNSENT_IN_KERNEL)

    def connection_lost(self, exc: Exception | None) -> None:
        owner = self._owner
        if self._dialled and owner.on_broken and owner._open.get(self.path) is self:
            owner.on_broken(self.path)
        owner._remove(self)

    def data_received(self, data: bytes) -> None:
        owner, buffer, (local, remote) = self._owner, self._partial, self.path
        buffer += data
        if self in owner._strangers and not owner._claimed(self):
            first = self._received < 4 <= len(buffer)
            self._received += len(data)
            if self._received > owner.limits.stranger_bytes or (
                first and buffer[2:4] != _BINDING_REQUEST
            ):
                self.close()
                return
        start, size = 0, len(buffer)
        while start + 2 <= size:
            end = start + 2 + (buffer[start] << 8 | buffer[start + 1])
            if end > size:
                break
            if end > start + 2:  # RFC 4571 §2 allows empty frames.
                owner._deliver(bytes(buffer[start + 2 : end]), remote, local)
            start = end
        del buffer[:start]

    def send(self, data: bytes) -> None:
        transport = self._transport
        room = transport.get_write_buffer_size() < self._owner.limits.write_buffer
        if room and not transport.is_closing():
            transport.write(len(data).to_bytes(2) + data)

    def close(self) -> None:
        """A peer that does not read must not keep it open. What the kernel has is still sent."""
        self._owner._remove(self)
        self._transport.abort()


def _peek(sock: socket.socket) -> bytes | None:
    """The first byte, or None if it is silent so far, as a browser's spare HTTP connection is."""
    try:
        return sock.recv(1, socket.MSG_PEEK)
    except OSError:
        return None


def _address(name: tuple[Any, ...] | None) -> TcpAddress:
    """There is no name if the peer has gone already. A dual-stack socket maps IPv4's."""
    host, port = name[:2] if name else ("", 0)
    return TcpAddress(host.removeprefix("::ffff:") if "." in host else host, port)


class _Acceptor:
    """Out of descriptors it pauses, with one warning; asyncio's logs a traceback for each try."""

    def __init__(self, sock: socket.socket, take: Callable[[socket.socket], None]) -> None:
        self._sock = sock
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        sock.listen(socket.SOMAXCONN)
        add_reader(self._loop, sock, self._accept)

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
            shortage.clear("descriptors", self)
        else:
            remove_reader(self._loop, self._sock)
        self._sock.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPT_BATCH):
            try:
                sock, _ = self._sock.accept()
            except OSError as error:  # Most often it is drained.
                if error.errno in _EXHAUSTED:
                    sentence = f"cannot accept connections: {error.strerror}"
                    shortage.report("descriptors", sentence, self)
                    remove_reader(self._loop, self._sock)
                    self._pause = self._loop.call_later(_ACCEPT_PAUSE, self._resume)
                return
            self._take(sock)

    def _resume(self) -> None:
        self._pause = None
        add_reader(self._loop, self._sock, self._accept)
        self._accept()
        if not self._pause:
            shortage.clear("descriptors", self)


async def accept(
    sock: socket.socket, protocol: ProtocolFactory, ssl: SSLContext | None = None
) -> None:
    """Serve a bound socket with any protocol, until cancelled. Then the socket is closed."""
    tasks = TaskSet()
    acceptor = _Acceptor(sock, lambda new: _spawn_server(tasks, new, protocol, ssl))
    try:
        await asyncio.get_running_loop().create_future()
    finally:
        acceptor.close()
        tasks.cancel()


async def _serve(sock: socket.socket, protocol: ProtocolFactory, ssl: SSLContext | None) -> None:
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().connect_accepted_socket(protocol, sock, ssl=ssl)
    except OSError:  # The peer left, or its TLS handshake failed.
        sock.close()


def _spawn_server(
    tasks: TaskSet, sock: socket.socket, protocol: ProtocolFactory, ssl: SSLContext | None
) -> None:
    """The socket is closed if the task is cancelled, which may be before it has begun."""
    task = tasks.spawn(_serve(sock, protocol, ssl))
    task.add_done_callback(lambda _: sock.close() if task.cancelled() else None)
