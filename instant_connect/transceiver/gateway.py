"""The transceiver's one UDP socket: it takes relays' headers off, and puts them back on replies.

Sessions see each client's true address, as if there were no relay. One that came to its relay over
TCP has a `TcpAddress` at both ends.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence

from instant_connect.fleet.tunnel import HEADER_SIZE, MAGIC, open_stack
from instant_connect.relay.flows import SocketAddress
from instant_connect.tickets.route import Route
from warp import aio
from warp.stun import addressee
from warp.wire import Address, DecodeError, Path, TcpAddress

MAX_CLIENTS = 32_768
"""Ways back in one generation. One that is unused for two generations is forgotten."""

_BETWEEN = 8


class Gateway:
    def __init__(
        self,
        udp: socket.socket,
        port: aio.Port,
        route: Route,
        keys: Callable[[], Sequence[bytes]],
        between: Callable[[], object],
    ) -> None:
        """`between` is called every few datagrams, for work that cannot wait for a whole batch."""
        self.address: Address = udp.getsockname()[:2]
        self._direct = False
        self._was_direct = False
        self.received = 0
        self.refused = 0
        """Datagrams with no genuine header for this transceiver."""
        self.probes: set[bytes] = set()
        """Datagrams that are only struck off this set when they come through a relay."""
        self._udp = udp
        self._port = port
        self._route = route
        self._keys = keys
        self._between = between
        self._checked: dict[bytes, Path] = {}
        self._ways: dict[Address, tuple[bytes, SocketAddress]] = {}
        self._older_ways: dict[Address, tuple[bytes, SocketAddress]] = {}
        port.add_link(self.address, self._send)
        port.add_link(TcpAddress(*self.address), self._send)
        asyncio.get_running_loop().add_reader(udp, port._reader(udp, self.address, self._unwrap))

    def allow_direct(self, allowed: bool) -> None:
        """Say whether new calls may come without a relay. Those in progress always may go on."""
        self._direct = allowed
        self._was_direct |= allowed

    def close(self) -> None:
        """The socket stays its caller's to close."""
        asyncio.get_running_loop().remove_reader(self._udp)

    def _unwrap(self, data: bytes, source: Address, _: Address) -> bool:
        """Take a datagram's relay headers off, and deliver it. Returns whether it was a call's."""
        self.received += 1
        if not self.received % _BETWEEN:
            self._between()
        if len(data) > HEADER_SIZE and data[0] == MAGIC:
            size = HEADER_SIZE * (data[2] + 1)
            stack, data = data[:size], data[size:]
            path = self._checked.get(stack) or self._check(stack)
        else:
            allowed = self._direct or (self._was_direct and self._is_in_progress(data, source))
            stack, path = b"", (self.address, source) if allowed else None
        if not (path and data):
            self.refused += 1
            return False
        if self.probes and data in self.probes:
            self.probes.remove(data)
            return False
        if len(self._ways) >= MAX_CLIENTS:
            self._ways, self._older_ways = {}, self._ways
        # The latest way wins, so replies follow a client to a relay that has restarted.
        local, client = path
        self._ways[client] = stack, source
        return self._port.deliver(data, client, local)

    def _is_in_progress(self, data: bytes, source: Address) -> bool:
        port = self._port
        return port._is_claimed(source, self.address) or bool(
            port.endpoint.find(addressee(data) or "")
        )

    def _check(self, stack: bytes) -> Path | None:
        try:
            header = open_stack(self._keys(), stack)
        except DecodeError:
            return None
        if header.route != self._route:
            return None
        if len(self._checked) >= MAX_CLIENTS:
            self._checked.clear()
        local = TcpAddress(*self.address) if isinstance(header.sender, TcpAddress) else self.address
        path = self._checked[stack] = local, header.sender
        return path

    def _send(self, data: bytes, client: Address) -> None:
        way = self._ways.get(client)
        if way is None and (way := self._older_ways.get(client)):
            self._ways[client] = way
        if way:
            self._udp.sendto(way[0] + data, way[1])
