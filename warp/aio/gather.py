"""Server-reflexive and relayed candidates, from the STUN and TURN servers that the caller names."""

import asyncio
import logging
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from warp.aio.port import Port
from warp.ice import make_candidate
from warp.ice.candidates import is_loopback
from warp.wire import Address, Datagram

if TYPE_CHECKING:
    from aioice import stun

_log = logging.getLogger("warp")
_URL = re.compile(
    r"(?P<scheme>stun|turns?):(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:?/\s]+))(?::(?P<port>\d{1,5}))?"
    r"(?:\?transport=(?P<transport>udp|tcp))?"
)


@dataclass(frozen=True, slots=True)
class IceServer:
    """`url` is as in RFCs 7064 and 7065: `stun:host`, `turn:host:3478?transport=tcp`, `turns:…`."""

    url: str
    username: str | None = None
    credential: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _parse(self.url)


async def gather(port: Port, servers: Sequence[IceServer], *, timeout: float = 2.0) -> None:
    """Add the servers' candidates to `port`.

    It returns once each server has answered on one interface, so a silent interface delays
    nothing, or after `timeout`. Later answers still count, and go to `port.on_candidate`.
    """
    waits = []
    for server in servers:
        done = asyncio.Event()
        ask = _ask_stun if _parse(server.url)[0] == "stun" else _allocate
        task = port.spawn(ask(port, server, done))
        task.add_done_callback(lambda _, done=done: done.set())  # type: ignore[misc]
        waits.append(done)
    try:
        async with asyncio.timeout(timeout):
            for done in waits:
                await done.wait()
    except TimeoutError:
        _log.warning("going on without the ICE servers that did not answer in %g s", timeout)


def _parse(url: str) -> tuple[str, Address, str]:
    """The scheme, the server's name and port, and the transport."""
    match = _URL.fullmatch(url.strip().lower())
    if match is None or int(match["port"] or 0) > 65535:
        raise ValueError(f"{url!r} is not a stun:, turn: or turns: URL")
    secure = match["scheme"] == "turns"
    address = match["ipv6"] or match["host"], int(match["port"] or (5349 if secure else 3478))
    return match["scheme"], address, "tcp" if secure else match["transport"] or "udp"


async def _ask_stun(port: Port, server: IceServer, done: asyncio.Event) -> None:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            *_parse(server.url)[1], type=socket.SOCK_DGRAM
        )
    except OSError as error:
        _log.warning("cannot resolve %s: %s", server.url, error)
        return
    by_family = {":" in str(item[4][0]): (str(item[4][0]), int(item[4][1])) for item in found}
    async with asyncio.TaskGroup() as group:
        for local in port.addresses:
            remote = by_family.get(":" in local[0])
            if remote and is_loopback(remote[0]) == is_loopback(local[0]):
                group.create_task(_Binding(port, local, remote).run(done))


class _Binding:
    """aioice's Binding transaction, sent from one of our sockets."""

    def __init__(self, port: Port, local: Address, remote: Address) -> None:
        from aioice import stun

        self._port = port
        self._path = local, remote
        self._request = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
        self._transaction = stun.Transaction(self._request, remote, self)

    async def run(self, done: asyncio.Event) -> None:
        from aioice import stun

        port, local = self._port, self._path[0]
        port.diverted[self._path] = self._on_datagram
        try:
            response, _ = await self._transaction.run()
        except stun.TransactionError:
            return
        finally:
            port.diverted.pop(self._path, None)
        mapped = response.attributes.get("XOR-MAPPED-ADDRESS")
        if mapped and all(candidate.address != mapped for candidate in port.candidates):
            rank = len(port.candidates)
            port.add_candidate(make_candidate(mapped, "srflx", related=local, rank=rank))
        done.set()

    def send_stun(self, message: "stun.Message", addr: Address) -> None:
        self._port.send(Datagram(self._port.now(), self._path[0], addr, bytes(message)))

    def _on_datagram(self, data: bytes) -> None:
        from aioice import stun

        try:
            message = stun.parse_message(data)
        except ValueError:
            return
        if message.transaction_id == self._request.transaction_id:
            self._transaction.response_received(message, self._path[1])


class _Allocation(asyncio.DatagramProtocol):
    def __init__(self, port: Port) -> None:
        self.address: Address = ("", 0)
        self.released = asyncio.Event()
        self._port = port

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        self._port.deliver(data, addr[:2], self.address)

    def connection_lost(self, exc: Exception | None) -> None:
        self.released.set()


async def _allocate(port: Port, server: IceServer, done: asyncio.Event) -> None:
    """Hold a TURN allocation for as long as the port is open."""
    from aioice import stun, turn

    scheme, address, transport = _parse(server.url)
    try:
        relay, allocation = await turn.create_turn_endpoint(
            lambda: _Allocation(port),
            address,
            server.username,
            server.credential,
            ssl=scheme == "turns",
            transport=transport,
        )
    except (OSError, stun.TransactionError) as error:
        _log.warning("no allocation from %s: %s", server.url, error)
        return
    try:
        allocation.address = relay.get_extra_info("sockname")
        port.add_link(allocation.address, relay.sendto)
        related, rank = relay.get_extra_info("related_address"), len(port.candidates)
        port.add_candidate(make_candidate(allocation.address, "relay", related=related, rank=rank))
        done.set()
        await allocation.released.wait()
    finally:
        relay.close()
        await asyncio.wait_for(allocation.released.wait(), timeout=1)
